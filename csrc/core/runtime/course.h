#pragma once

#include "plan/simulator.h"

namespace ebbtide {

// A plan, with what following it needs to look up. It never changes.
struct Course {
  struct Eviction {
    SlotIndex slot = 0;
    bool drop = false;
    OpIndex from = 0;
    OpIndex until = 0;
    bool far = false;
  };

  // The plan must be valid.
  Course(const Trace& trace, Plan chosen, const Limits& made_for);
  Course(const Course&) = delete;
  Course& operator=(const Course&) = delete;

  // Those that start at `position`, or with `overdue`, all that should be under way there.
  std::vector<Eviction> due(OpIndex position, bool overdue) const;

  const Plan plan;
  const Limits limits;
  const Bytes roomy_peak;
  const Folded step;
  const Prediction prediction;
  std::vector<std::vector<const Swap*>> by_slot;  // each in order of need
  std::vector<Eviction> evictions;                // in order of start
};

}  // namespace ebbtide
