#include "plan/forecaster.h"

#include <algorithm>
#include <set>

#include "plan/check.h"
#include "plan/row_blocks.h"

namespace ebbtide {
namespace {

// Its storages, its scratch, and the storages that cannot move while it runs.
Bytes largest_operator(const Trace& trace) {
  Bytes largest = 0;
  for (const Op& op : trace.ops) {
    std::set<SlotIndex> slots;
    Bytes need = op.scratch + op.fixed;
    for (const Use& use : op.uses) {
      if (slots.insert(use.slot).second) need += trace.slots[use.slot].size();
    }
    largest = std::max(largest, need);
  }
  return largest;
}

}  // namespace

Forecaster::Forecaster(Trace trace, const Run& run, Effort effort)
    : trace_(std::move(trace)),
      index_(trace_),
      peak_demand_(index_.peak()),
      effort_(effort),
      releasable_code_(run.released_code),
      model_{.kind = run.kind,
             .overhead = run.budget - run.limit - run.headroom + run.released_code} {
  if (run.kind == BudgetModel::Kind::kDevice && run.headroom > 0 && run.headroom < run.budget) {
    model_.headroom_share = static_cast<double>(run.headroom) / static_cast<double>(run.budget);
  } else {
    model_.fixed_headroom = run.headroom;
  }
}

// The blocks shrink with the limit, so it searches.
Bytes Forecaster::least_for_operators(const Limits& limits) const {
  Bytes enough = largest_operator(trace_);
  if (std::ranges::none_of(trace_.ops, &Op::row_key)) return enough;
  Limits smaller = limits;
  for (Bytes too_little = 0; enough - too_little > std::max(enough / 100, kMiB);) {
    smaller.memory = (enough + too_little) / 2;
    const bool fits = largest_operator(slice_trace(trace_, smaller, {}).trace) <= smaller.memory;
    (fits ? enough : too_little) = smaller.memory;
  }
  return enough;
}

Bytes Forecaster::smallest_budget(const Limits& limits) const {
  const Bytes least = least_for_operators(limits);
  const Bytes memory = limits.disk < peak_demand_ ? smallest_planned(limits, least) : least;
  return model_.with_margin(model_.budget_for(memory));
}

Prediction Forecaster::predict(Bytes budget, const Limits& limits) const {
  Bytes memory = model_.limit(budget);
  if (peak_demand_ - memory > BudgetModel::kShortageForCode) memory += releasable_code_;
  Prediction step = plan(limits, limit_to_plan_for(memory, peak_demand_));
  // Freed memory is kept for reuse, so a step that moves anything fills what it is given.
  const Bytes filled = budget - model_.fixed_headroom;
  step.peak = peak_demand_ > memory ? filled : std::min(roomy_peak(), filled);
  return step;
}

Prediction Forecaster::plan(Limits limits, Bytes memory) const {
  limits.memory = memory;
  check_limits(limits);
  Deferrals deferrals;
  add_deferrals(trace_, limits, deferrals);
  const auto [trace, sliced] = slice_trace(trace_, limits, deferrals);
  const Plan chosen = make_plan(trace, limits, {}, effort_);
  Prediction step =
      simulate(Replays(trace, limits.machine).fold(chosen.drops), chosen.swaps, limits);
  step.sliced = sliced;
  // A chain runs again for each operator that reads it, which a roomy step is spared.
  if (sliced > 0)
    step.replay += std::max(TraceIndex(trace).start.back() - index_.start.back(), 0.0);
  return step;
}

Bytes Forecaster::smallest_planned(const Limits& limits, Bytes too_little) const {
  Bytes enough = peak_demand_;
  while (enough - too_little > std::max(enough / 50, kMiB)) {
    const Bytes middle = (enough + too_little) / 2;
    (plan(limits, middle).peak <= middle ? enough : too_little) = middle;
  }
  return enough + enough / 50;
}

}  // namespace ebbtide
