#pragma once

#include <stop_token>

#include "plan/best_plan.h"
#include "plan/swaps.h"

namespace ebbtide {

// In a short step each choice weighs much, and greedy ones miss. This changes one or two at a time,
// for a fixed amount of work. It leaves a long step's plan alone. `options` are the possible drops.
void improve(BestPlan& best, const Replays& replays, const std::vector<Drop>& options,
             const SwapStyle& style, const Limits& limits, const std::stop_token& stop);

}  // namespace ebbtide
