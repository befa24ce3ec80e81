#pragma once

#include "plan/plan.h"

namespace ebbtide {

// Chooses the swaps that keep resident storages within `limit` in the least predicted time. If no
// plan fits, it comes as close as it can. Pure, and O(n log n) in the trace's uses.
Plan plan_swaps(const Trace& trace, const TraceIndex& index, Bytes limit, const Machine& machine);

// When to start a load that is needed at `needed_at`, if nothing else were on the link.
OpIndex load_position(const TraceIndex& index, OpIndex needed_at, Bytes size,
                      const Machine& machine);

}  // namespace ebbtide
