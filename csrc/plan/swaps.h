#pragma once

#include "plan/loads.h"
#include "plan/replays.h"

namespace ebbtide {

struct SwapStyle {
  // Transfers overlap with computing only if some room is left for bytes in flight. More room hides
  // more and moves more.
  Bytes slack = 0;
  // Each transfer has a fixed cost, so smaller storages are swapped only where nothing else will
  // do.
  Bytes spared_below = 0;
};

inline bool has_swaps(const Folded& step, const Limits& limits) {
  return limits.disk > 0 &&
         (step.index.peak() > limits.memory || step.trace.count(SavePolicy::kSwap) > 0);
}

// The ordered swaps, and those that keep the step within the limits, or as near as they can. O(n
// log n).
std::vector<Swap> choose_swaps(const Trace& trace, const TraceIndex& index,
                               const std::vector<Gap>& gaps, const Limits& limits,
                               const SwapStyle& style);

// The gaps that `reserved` marks, and as many more as the limit needs.
std::vector<Gap> complete_swaps(const Trace& trace, const TraceIndex& index,
                                const std::vector<Gap>& gaps, const Limits& limits,
                                const std::vector<bool>& reserved);

}  // namespace ebbtide
