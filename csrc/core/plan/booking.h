#pragma once

#include <span>

#include "plan/gaps.h"
#include "plan/pace.h"
#include "plan/plan.h"

namespace ebbtide {

// Swaps that the link has the time for.
struct Booking {
  std::vector<bool> gaps{};     // whether each is swapped
  std::vector<Bytes> relief{};  // at each operator: written by then, and not yet being loaded
};

// Brings demand as near to `limits.memory` as swaps can with no stall beyond those in `pace`. The
// link's time goes to the highest peaks, and there to the gaps with the highest `prices`, if given,
// and then the longest.
Booking book_swaps(const Trace& trace, const TraceIndex& index, const std::vector<Gap>& gaps,
                   const Limits& limits, const Pace& pace, std::span<const double> prices = {});

}  // namespace ebbtide
