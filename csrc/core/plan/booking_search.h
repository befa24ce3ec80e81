#pragma once

#include <stop_token>

#include "plan/best_plan.h"
#include "plan/drops.h"

namespace ebbtide {

// For a steady link. Its time is booked first, for the gaps that are dearest to rebuild, and drops
// take what is left over. `drops` is null if there may be none.
void search_bookings(BestPlan& best, const Replays& replays, const DropPlanner* drops,
                     const DropPlanner::Style& style, const Limits& limits,
                     const std::stop_token& stop);

}  // namespace ebbtide
