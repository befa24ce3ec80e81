// What a device session adjusts over its first steps: its pinned memory and its headroom.
#include <gtest/gtest.h>

#include "backends/device/device_budget.h"
#include "backends/device/host/pinner.h"
#include "rigs.h"

namespace ebbtide {
namespace {

constexpr Seconds kOperator = 0.001;

// A host tier whose slabs take ten operators' time each to pin.
class Pinning {
 public:
  explicit Pinning(sim::Schedule schedule) : device_({.schedule = schedule}) {
    pinner_.aim_at(kGoal, static_cast<double>(store_->largest_piece()) / (10 * kOperator));
  }

  // Returns the share of the goal that is pinned afterwards.
  double run(int operators) {
    for (int i = 0; i < operators; ++i) {
      device_.sim->launch(sim::kDefaultStream, {.seconds = kOperator});
      pinner_.advance(clock_ += kOperator);
    }
    return static_cast<double>(store_->pool().held()) / kGoal;
  }

 private:
  static constexpr Bytes kGoal = 32 * kMiB;

  SimulatedDevice device_;
  std::shared_ptr<HostStore> store_ =
      std::make_shared<HostStore>(device_.pinned_memory(), kGoal, nullptr, 0);
  Pinner pinner_{device_, *store_};
  Seconds clock_ = 0;
};

TEST(Pinner, WaitsUntilTheDeviceHasWorkForTwoSlabs) {
  Pinning pinning(sim::Schedule::kLatest);
  EXPECT_EQ(pinning.run(19), 0);
  EXPECT_EQ(pinning.run(10), 1);
}

TEST(Pinner, GoesOnSlowlyIfTheHostNeverGetsAhead) {
  Pinning pinning(sim::Schedule::kEager);
  EXPECT_EQ(pinning.run(300), 0);
  const double share = pinning.run(100);
  EXPECT_GT(share, 0);
  EXPECT_LE(share, 0.25);
  EXPECT_EQ(pinning.run(4000), 1);
}

class HeadroomTest : public testing::Test {
 protected:
  static constexpr Bytes kBudget = 512 * kMiB;

  HeadroomTest() { budget.measure_fully(); }

  void fail_in_a_step(bool planned = true) {
    EXPECT_THROW(rig.device.allocate(2 * kBudget), NoRoom);
    budget.end_step(planned);
  }
  // Each block finds a cached one of another size in its way.
  void retry_in_a_step(int times) {
    rig.device.empty_cache();
    for (int i = 0; i <= times; ++i) rig.device.allocate(kBudget / 2 + (i + 1) * 2 * kMiB);
    budget.end_step(true);
  }
  int easy_steps_until(Bytes headroom) {
    int steps = 0;
    for (; budget.headroom() > headroom && steps < 1000; ++steps) budget.end_step(true);
    return steps;
  }

  DeviceRig rig{kUnlimited, Planning::kAtOnce, kBudget};
  const int kernels = 0;
  DeviceBudget budget{
      {.budget = kBudget, .disk = {}}, rig.engine().storages(), rig.device, kernels};
};

TEST_F(HeadroomTest, GrowsOnlyWhenAPlannedStepFails) {
  const Bytes first = budget.headroom();
  fail_in_a_step(/*planned=*/false);
  EXPECT_EQ(budget.headroom(), first);
  fail_in_a_step();
  EXPECT_GT(budget.headroom(), first);
}

TEST_F(HeadroomTest, StopsGrowingForAFewRetriesThatItDoesNotPrevent) {
  const Bytes first = budget.headroom();
  retry_in_a_step(4);
  const Bytes grown = budget.headroom();
  EXPECT_GT(grown, first);
  for (const int times : {4, 6, 3}) retry_in_a_step(times);
  EXPECT_EQ(budget.headroom(), grown);
  retry_in_a_step(12);
  EXPECT_GT(budget.headroom(), grown);
}

TEST_F(HeadroomTest, ShrinksAgainButWaitsLongerEachTimeThatWasTooSoon) {
  const Bytes first = budget.headroom() + kMiB;  // since shares are rounded
  fail_in_a_step();
  const int steps = easy_steps_until(first);
  EXPECT_GT(steps, 0);
  EXPECT_LE(steps, 8);
  fail_in_a_step();
  EXPECT_EQ(easy_steps_until(first), 2 * steps);
}

}  // namespace
}  // namespace ebbtide
