#pragma once

#include "plan/gaps.h"
#include "plan/op_start_times.h"
#include "plan/plan.h"

namespace ebbtide {

// Swaps all of `gaps`, and finds the tier for each and the time to load it.
std::vector<Swap> schedule_swaps(const Trace& trace, const TraceIndex& index,
                                 const std::vector<Gap>& gaps, const Limits& limits,
                                 const OpStartTimes& start_times);

// When to start a load that is needed at `needed_at`, if nothing else were on the link.
OpIndex load_position(const TraceIndex& index, OpIndex needed_at, Bytes size,
                      const Machine& machine);

}  // namespace ebbtide
