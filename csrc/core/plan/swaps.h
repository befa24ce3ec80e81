#pragma once

#include "plan/gaps.h"
#include "plan/plan.h"

namespace ebbtide {

struct SwapStyle {
  // Transfers overlap with computing only if some room is left for bytes in flight. More room hides
  // more and moves more.
  Bytes slack = 0;
  // Each transfer has a fixed cost, so smaller storages are swapped only where nothing else will
  // do.
  Bytes spared_below = 0;
};

// The swaps that keep the step within the limits, or as near as they can. O(n log n).
std::vector<Swap> choose_swaps(const Trace& trace, const TraceIndex& index,
                               const std::vector<Gap>& gaps, const Limits& limits,
                               const SwapStyle& style);

// When to start a load that is needed at `needed_at`, if nothing else were on the link.
OpIndex load_position(const TraceIndex& index, OpIndex needed_at, Bytes size,
                      const Machine& machine);

}  // namespace ebbtide
