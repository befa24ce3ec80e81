#include <random>

#include "runtime_fixture.h"

namespace ebbtide {
namespace {

TEST_F(RuntimeTest, RescuesTheFirstStepAndPlansTheNext) {
  step(40);
  EXPECT_GT(runtime.stats(*session).last_step.rescues, 0);
  repeat_until_planned([&] { step(40); });
  const Counters last = runtime.stats(*session).last_step;
  EXPECT_TRUE(runtime.replaying(*session));
  EXPECT_EQ(last.rescues, 0);
  EXPECT_GE(last.swapped_in_bytes, 40 * kMiB - kLimit);
  expect_empty();
}

TEST_F(RuntimeTest, AStalePlanStillHoldsTheLimit) {
  for (const int layers : {20, 20, 60, 3, 35}) step(layers);
  expect_empty();
}

TEST_F(RuntimeTest, KeepsAPlanForEachKindOfStep) {
  repeat_until_planned([&] {
    step(20);
    step(30);
  });
  EXPECT_EQ(runtime.stats(*session).last_step.rescues, 0);
}

TEST_F(RuntimeTest, RefusesAnOperatorThatCannotFitAndGoesOn) {
  const Tensor input = run({}, 8 * kMiB, 1);
  EXPECT_THROW(run({input}, 8 * kMiB, 2), BudgetError);
  free(run({input}, kMiB, 2));
  free(input);
  expect_empty();
}

TEST_F(RuntimeTest, ReportsAFailedDiskAndGoesOn) {
  const Tensor first = run({}, 8 * kMiB, 1);
  {
    const Fault fault(os::Call::kWrite, ENOSPC);
    EXPECT_THROW(run({}, 8 * kMiB, 2), SpillError);
  }
  free(run({}, 8 * kMiB, 2));
  {
    const Fault fault(os::Call::kRead, EIO);
    EXPECT_THROW(run({first}, kMiB, 3), SpillError);
  }
  free(run({first}, kMiB, 3));
  free(first);
  expect_empty();
}

TEST_F(RuntimeTest, TwoOperatorsThatEachFitTakeTurns) {
  const auto work = [&] {
    const Tensor input = run({}, 5 * kMiB, 1);
    for (int round = 0; round < 40; ++round) free(run({input}, 5 * kMiB, 2));
    free(input);
  };
  std::thread other(work);
  work();
  other.join();
  expect_empty();
}

TEST_F(RuntimeTest, ThreadsShareTheLimitUnderSeededStress) {
  const auto work = [&](unsigned seed) {
    std::mt19937 random(seed);
    const auto size = [&] {
      return Runtime::kSmallest + static_cast<Bytes>(random() % (3 * kMiB));
    };
    std::vector<Tensor> live{run({}, size(), seed)};
    for (int round = 0; round < 200; ++round) {
      const Tensor input = live[random() % live.size()];
      if (random() % 10 == 0) runtime.expose(input.bytes.data);
      live.push_back(run({input, live[random() % live.size()]}, size(), random() % 1000));
      if (round % 25 == 24) runtime.end_step(*session);
      if (live.size() < 8) continue;
      std::swap(live[random() % live.size()], live.back());
      free(live.back());
      live.pop_back();
    }
    for (const Tensor& tensor : live) free(tensor);
  };
  std::thread other(work, 1);
  work(2);
  other.join();
  EXPECT_GT(runtime.stats(*session).total.swapped_in_bytes, 100 * kMiB);
  expect_empty();
}

}  // namespace
}  // namespace ebbtide
