#pragma once

#include "plan/gaps.h"

namespace ebbtide {

// A slot's gaps between two changes to it share one copy in a lower tier, and so one write.
struct Copies {
  // `gaps` are ordered by their start.
  Copies(const Trace& trace, const std::vector<Gap>& gaps);

  struct Copy {
    SlotIndex slot = 0;
    // It takes space from its first gap until the slot is changed or freed. That is past the
    // step's end if it is in the next step.
    OpIndex from = 0;
    OpIndex until = 0;
    bool constant = false;  // no step changes the slot, so it was written long ago
  };
  std::vector<Copy> all;
  std::vector<int> of_gap;
};

}  // namespace ebbtide
