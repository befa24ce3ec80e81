#include "plan/forecaster.h"

#include <algorithm>
#include <set>

#include "plan/check.h"

namespace ebbtide {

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

Bytes Forecaster::largest_operator() const {
  Bytes largest = 0;
  for (const Op& op : trace_.ops) {
    std::set<SlotIndex> slots;
    Bytes need = op.scratch + op.fixed;
    for (const Use& use : op.uses) {
      if (slots.insert(use.slot).second) need += trace_.slots[use.slot].size();
    }
    largest = std::max(largest, need);
  }
  return largest;
}

Bytes Forecaster::smallest_budget(const Limits& limits) const {
  const Bytes least = largest_operator();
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
  const Plan chosen = make_plan(trace_, limits, {}, effort_);
  return simulate(Replays(trace_, limits.machine).fold(chosen.drops), chosen.swaps, limits);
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
