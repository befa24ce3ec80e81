#include <random>

#include "runtime_fixture.h"

namespace ebbtide {
namespace {

class NoDiskTest : public RuntimeTest {
 protected:
  NoDiskTest() : RuntimeTest(0) {}

  // Leaves no room for anything that can be dropped.
  void squeeze(Bytes held) { free(run({}, kLimit - held, 0)); }
  Counters counters() { return runtime.stats(*session).total; }
};

TEST_F(NoDiskTest, DropsInTheFirstStepAndPlansTheNext) {
  step(30, true);
  EXPECT_GT(runtime.stats(*session).last_step.rescues, 0);
  repeat_until_planned([&] { step(30, true); });
  const Counters last = runtime.stats(*session).last_step;
  EXPECT_EQ(last.rescues, 0);
  EXPECT_GE(last.recomputed_bytes, 30 * kMiB - kLimit);
  EXPECT_EQ(last.swapped_out_bytes, 0);
  expect_empty();
}

TEST_F(NoDiskTest, RefusesWhatCanNeitherBeDroppedNorSwapped) {
  const Tensor first = run({}, 8 * kMiB, 1);
  EXPECT_THROW(run({}, 8 * kMiB, 2), BudgetError);
  free(first);
  expect_empty();
}

TEST_F(NoDiskTest, AnInputOutlivesItsTensorWhileADroppedStorageNeedsIt) {
  const Tensor input = run({}, kMiB, 1);
  const Tensor result = run({input}, 4 * kMiB, 2, true);
  squeeze(kMiB);
  free(input);
  EXPECT_EQ(runtime.stats(*session).resident_bytes, kMiB);
  free(run({result}, kMiB, 3));
  EXPECT_EQ(counters().recomputed_bytes, 4 * kMiB);
  EXPECT_EQ(runtime.stats(*session).resident_bytes, 4 * kMiB);
  free(result);
  expect_empty();
}

TEST_F(NoDiskTest, AWriteToAnInputCopiesItOrRebuildsFirstWhicheverIsSmaller) {
  for (const Bytes size : {kMiB, 4 * kMiB}) {
    Tensor input = run({}, size, 1);
    const Tensor result = run({input}, 2 * kMiB, 2, true);
    squeeze(size);
    const Bytes before = counters().recomputed_bytes;
    overwrite(input, 3);
    EXPECT_EQ(counters().recomputed_bytes > before, size > 2 * kMiB);
    free(run({result, input}, kMiB, 4));
    free(result);
    free(input);
    expect_empty();
  }
}

TEST_F(NoDiskTest, TakingTheAddressRebuilds) {
  const Tensor result = run({}, 4 * kMiB, 1, true);
  squeeze(0);
  EXPECT_EQ(counters().dropped_bytes, 4 * kMiB);
  runtime.expose(result.bytes.data);
  EXPECT_TRUE(holds(result.bytes, 1));
  EXPECT_THROW(squeeze(0), BudgetError);
  free(result);
}

TEST_F(NoDiskTest, AParallelLoopLeavesRebuildingToAnotherThread) {
  const Tensor result = run({}, 4 * kMiB, 1, true);
  squeeze(0);
  runtime.expose(result.bytes.data, {.worker_thread = true});
  EXPECT_TRUE(holds(result.bytes, 1));
  free(result);
}

TEST_F(NoDiskTest, RecipesReadASnapshotOfAnExposedInputOnceThatPays) {
  const Tensor input = run({}, 2 * kMiB, 1);
  runtime.expose(input.bytes.data);
  std::vector<Tensor> results;
  for (int seed = 2; seed < 10; ++seed) results.push_back(run({input}, 2 * kMiB, seed, true));
  fill(input.bytes, 99);
  for (const Tensor& result : results) {
    free(run({result}, kMiB, 0));
    free(result);
  }
  EXPECT_GE(counters().recomputed_bytes, 8 * kMiB);
  free(input);
  runtime.end_step(*session);
  expect_empty();
}

TEST_F(NoDiskTest, ALongChainOfRecipesIsFreedWithoutRecursion) {
  Tensor last = run({}, Runtime::kSmallest, 0, true);
  for (int i = 1; i < 20'000; ++i)
    free(std::exchange(last, run({last}, Runtime::kSmallest, i, true)));
  free(last);
  expect_empty();
}

TEST_F(RuntimeTest, ThreadsDropWriteExposeAndFreeUnderSeededStress) {
  const Tensor shared = run({}, kMiB, 7, true);
  const auto work = [&](unsigned seed) {
    std::mt19937 random(seed);
    const auto size = [&] {
      return Runtime::kSmallest + static_cast<Bytes>(random() % (2 * kMiB));
    };
    std::vector<Tensor> live{run({}, size(), seed)};
    for (int round = 0; round < 300; ++round) {
      Tensor& input = live[random() % live.size()];
      if (random() % 16 == 0) runtime.expose(input.bytes.data);
      if (random() % 8 == 0) overwrite(input, random() % 1000);
      const Tensor other = random() % 2 == 0 ? shared : live[random() % live.size()];
      live.push_back(run({input, other}, size(), random() % 1000, random() % 4 > 0));
      if (round % 25 == 24) runtime.end_step(*session);
      if (live.size() < 10) continue;
      std::swap(live[random() % live.size()], live.back());
      free(live.back());
      live.pop_back();
    }
    for (const Tensor& tensor : live) free(tensor);
  };
  std::thread other(work, 1);
  work(2);
  other.join();
  free(shared);
  EXPECT_GT(runtime.stats(*session).total.recomputed_bytes, 0);
  expect_empty();
}

}  // namespace
}  // namespace ebbtide
