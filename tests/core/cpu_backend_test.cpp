#include <thread>

#include "rigs.h"
#include "stress.h"

namespace ebbtide {
namespace {

class CpuBackendTest : public testing::Test, public CpuRig {};

class CpuStressTest : public testing::Test, public CpuRig {
 protected:
  CpuStressTest() : CpuRig(kUnlimited, Planning::kInBackground) {}
};

class NoDiskTest : public testing::Test, public CpuRig {
 protected:
  NoDiskTest() : CpuRig(0) {}

  // Leaves no room for anything that can be dropped.
  void squeeze() { free(run({}, kLimit, 0)); }
};

TEST_F(CpuBackendTest, TwoOperatorsThatEachFitTakeTurns) {
  const auto work = [&] {
    const Tensor input = run({}, 5 * kMiB, 1);
    for (int round = 0; round < 40; ++round) free(run({input}, 5 * kMiB, 2));
    free(input);
  };
  std::thread other(work);
  work();
  other.join();
  expect_empty();
  EXPECT_EQ(stats().spilled_bytes, 0);
}

TEST_F(CpuStressTest, KeepsItsInvariantsWhileThreadsAlsoTakeAddresses) {
  const Tensor shared = run({}, kMiB, 7, true);
  const auto work = [&](unsigned seed) {
    stress(*this, shared, seed, 3 * kMiB, [&, round = 0](const Tensor& tensor) mutable {
      if (++round % 12 == 0) backend.expose(tensor.bytes.data);
    });
  };
  std::thread other(work, 1);
  work(2);
  other.join();
  free(shared);
  EXPECT_GT(counters().recomputed_bytes, 0);
  EXPECT_GT(counters().swapped_in_bytes, 100 * kMiB);
  expect_empty();
  EXPECT_EQ(stats().spilled_bytes, 0);
}

TEST_F(CpuBackendTest, TheCheckOfInvariantsNoticesAStateThatWasChangedPastTheTable) {
  const Tensor tensor = run({}, kMiB, 1);
  Storage& storage =
      *engine().with_lock([&] { return engine().storages().find(tensor.bytes.data); });
  engine().with_lock([&] { storage.unmovable = UnmovableReason::kKept; });
  EXPECT_THROW(engine().check_invariants(), std::logic_error);
  engine().with_lock([&] { storage.unmovable = UnmovableReason::kNone; });
  EXPECT_NO_THROW(engine().check_invariants());
  free(tensor);
}

TEST_F(NoDiskTest, TakingTheAddressRebuilds) {
  const Tensor result = run({}, 4 * kMiB, 1, true);
  squeeze();
  EXPECT_EQ(counters().dropped_bytes, 4 * kMiB);
  backend.expose(result.bytes.data);
  EXPECT_TRUE(holds(result.bytes, 1));
  EXPECT_THROW(squeeze(), BudgetError);
  free(result);
}

TEST_F(NoDiskTest, AParallelLoopLeavesRebuildingToAnotherThread) {
  const Tensor result = run({}, 4 * kMiB, 1, true);
  squeeze();
  backend.expose(result.bytes.data, {.worker_thread = true});
  EXPECT_TRUE(holds(result.bytes, 1));
  free(result);
}

TEST_F(NoDiskTest, RecipesReadASnapshotOfAnExposedInputOnceThatPays) {
  const Tensor input = run({}, 2 * kMiB, 1);
  backend.expose(input.bytes.data);
  std::vector<Tensor> results;
  for (int seed = 2; seed < 10; ++seed) results.push_back(run({input}, 2 * kMiB, seed, true));
  fill(input.bytes, 99);
  for (const Tensor& result : results) {
    free(run({result}, kMiB, 0));
    free(result);
  }
  EXPECT_GE(counters().recomputed_bytes, 8 * kMiB);
  free(input);
  engine().end_step(state());
  expect_empty();
}

TEST_F(NoDiskTest, ALongChainOfRecipesIsFreedWithoutRecursion) {
  Tensor last = run({}, Engine::kSmallest, 0, true);
  for (int i = 1; i < 20'000; ++i)
    free(std::exchange(last, run({last}, Engine::kSmallest, i, true)));
  free(last);
  expect_empty();
}

}  // namespace

}  // namespace ebbtide
