#pragma once

#include "trace/trace.h"

namespace ebbtide {

// Operators [from, to) during which a slot is alive and unused.
struct Gap {
  SlotIndex slot = 0;
  OpIndex from = 0;
  OpIndex to = 0;
  bool ends_in_use = false;
  // Where it is next wanted, past the step's end if that is in the next step.
  OpIndex horizon = 0;
  // A storage that outlives steps idles from its last use in one to its first use in the next.
  // Those two gaps name each other, and are swapped together or not at all.
  int twin = -1;
  bool ordered = false;  // the longest of a slot that the program wants swapped
};

// The gaps of all plannable slots that are not spent dropped, ordered by their start.
// Slots that `spared` marks are left out.
std::vector<Gap> find_gaps(const Trace& trace, const TraceIndex& index,
                           const std::vector<bool>& spared = {});

}  // namespace ebbtide
