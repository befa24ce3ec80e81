#pragma once

#include <stop_token>

#include "plan/best_plan.h"
#include "plan/drops.h"
#include "plan/planner.h"

namespace ebbtide {

// The swaps for a step whose drops are settled.
std::vector<Swap> reserve_swaps(const Folded& step, const Limits& limits);

// For a steady link. Its time is reserved first, for the tensors that cost most to recompute, and
// drops take what is left over. `drops` is null if there may be none.
void search_reservations(BestPlan& best, const Replays& replays, const DropPlanner* drops,
                         const DropPlanner::Style& style, const Limits& limits,
                         const std::stop_token& stop, Effort effort);

}  // namespace ebbtide
