// Whatever the checker lets through, the planner and the simulator must survive.
#include <gtest/gtest.h>

#include <random>

#include "base/errors.h"
#include "plan/check.h"
#include "plan/planner.h"
#include "predictions.h"
#include "traces.h"

namespace ebbtide {
namespace {

class Damage {
 public:
  explicit Damage(unsigned seed) : random_(seed) {}

  int below(std::size_t bound) { return static_cast<int>(random_() % bound); }
  int index(std::size_t count) { return below(20) == 0 ? kAfterStep : below(count + 3) - 1; }
  Bytes size() { return below(9) == 0 ? -1 : (Bytes{1} << static_cast<unsigned>(below(43))) - 1; }

  void change(Trace& trace) {
    Slot& slot = trace.slots[below(trace.slots.size())];
    Op& op = trace.ops[below(trace.ops.size())];
    const std::array<std::function<void()>, 10> changes = {
        [&] { slot.born = index(trace.ops.size()); },
        [&] { slot.end = index(trace.ops.size()); },
        [&] { slot.storage.size = size(); },
        [&] { slot.droppable = !slot.droppable; },
        [&] { slot.plannable = !slot.plannable; },
        [&] { op.uses[below(op.uses.size())].slot = index(trace.slots.size()); },
        [&] { op.uses[below(op.uses.size())].writes = true; },
        [&] { op.scratch = size(); },
        [&] { op.seconds = static_cast<double>(size()); },
        [&] { op.replay_seconds = static_cast<double>(size()); }};
    changes[below(changes.size())]();
  }

  void change(Plan& plan, const Trace& trace) {
    const SlotIndex slot = index(trace.slots.size());
    const OpIndex at = index(trace.ops.size());
    if (below(2) == 0) return plan.drops.push_back({.slot = slot, .at = at});
    plan.swaps.push_back({.slot = slot,
                          .out_at = at,
                          .in_at = below(2) == 0 ? kAfterStep : index(trace.ops.size()),
                          .to_disk = below(8) == 0});
  }

 private:
  std::mt19937 random_;
};

bool is_accepted(const std::function<void()>& check) {
  try {
    check();
  } catch (const PlanError&) {
    return false;
  }
  return true;
}

Limits limits_for(unsigned seed) {
  return {.memory = (40 + seed % 60) * kMiB, .host = seed % 3 == 0 ? 32 * kMiB : kUnlimited};
}

void expect_damaged_traces_refused_or_planned(unsigned first_seed, unsigned end_seed) {
  unsigned accepted = 0;
  for (unsigned seed = first_seed; seed < end_seed; ++seed) {
    SCOPED_TRACE(seed);
    Damage damage(seed);
    Trace trace = Chain{.layers = 4, .repeatable = true}.record();
    for (unsigned i = 0; i <= seed % 3; ++i) damage.change(trace);
    if (!is_accepted([&] { check_trace(trace); })) continue;
    ++accepted;
    const Limits limits = limits_for(seed);
    const Plan plan = checked(make_plan(trace, limits), trace, limits);
    EXPECT_TRUE(std::isfinite(predict(trace, plan, limits).seconds));
  }
  EXPECT_GT(accepted, (end_seed - first_seed) / 5);
}

TEST(Planner, ADamagedTraceIsRefusedOrGetsAValidPlan) {
  expect_damaged_traces_refused_or_planned(0, 30);
}

TEST(Long, FurtherDamagedTracesAreRefusedOrGetAValidPlan) {
  expect_damaged_traces_refused_or_planned(30, 150);
}

TEST(Planner, ARandomPlanIsRefusedOrCanBeSimulated) {
  std::size_t longest = 0;
  for (unsigned seed = 0; seed < 150; ++seed) {
    SCOPED_TRACE(seed);
    Damage damage(seed);
    const Trace trace = Chain{.layers = 5, .repeatable = true}.record();
    const Limits limits = limits_for(seed);
    Plan plan;
    for (int attempt = 0; attempt < 100; ++attempt) {
      Plan longer = plan;
      damage.change(longer, trace);
      if (!is_accepted([&] { plan = checked(longer, trace, limits); })) continue;
      const Prediction prediction = predict(trace, plan, limits);
      ASSERT_GE(prediction.stall, 0);
      ASSERT_GT(prediction.peak, 0);
    }
    longest = std::max(longest, plan.swaps.size() + plan.drops.size());
  }
  EXPECT_GT(longest, 8);
}

}  // namespace
}  // namespace ebbtide
