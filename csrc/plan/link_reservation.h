#pragma once

#include <span>

#include "plan/gaps.h"
#include "plan/op_start_times.h"
#include "plan/plan.h"

namespace ebbtide {

// Swaps that the link has the time for.
struct LinkReservation {
  std::vector<bool> gaps{};     // whether each is swapped
  std::vector<Bytes> relief{};  // at each operator: written by then, and not yet being loaded
};

// Brings demand as near to `limits.memory` as swaps can with no stall beyond those in
// `start_times`. The link's time goes to the highest peaks, and there to the gaps with the highest
// `prices`, if given, and then the longest.
LinkReservation reserve_link(const Trace& trace, const TraceIndex& index,
                             const std::vector<Gap>& gaps, const Limits& limits,
                             const OpStartTimes& start_times, std::span<const double> prices = {});

}  // namespace ebbtide
