#pragma once

#include "plan/check.h"
#include "plan/planner.h"
#include "plan/simulator.h"

namespace ebbtide {

inline Prediction predict(const Trace& trace, const Plan& unchecked, const Limits& limits) {
  const Plan plan = checked(unchecked, trace, limits);
  return simulate(Replays(trace, limits.machine).fold(plan.drops), plan.swaps, limits);
}

inline Prediction planned(const Trace& trace, const Limits& limits) {
  return predict(trace, make_plan(trace, limits), limits);
}

}  // namespace ebbtide
