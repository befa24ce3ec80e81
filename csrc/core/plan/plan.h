#pragma once

#include "trace/trace.h"

namespace ebbtide {

// What the planner knows of the machine.
struct Machine {
  double write_speed = 1e9;  // bytes a second
  double read_speed = 1e9;
  Seconds latency = 100e-6;  // of each transfer

  Seconds write_time(Bytes size) const { return latency + static_cast<double>(size) / write_speed; }
  Seconds read_time(Bytes size) const { return latency + static_cast<double>(size) / read_speed; }
};

// One gap that a slot spends swapped out. A position p is the moment before operator p.
struct Swap {
  SlotIndex slot = 0;
  OpIndex out_at = 0;              // the write starts
  OpIndex in_at = kAfterStep;      // the load may start, if there is room
  OpIndex needed_at = kAfterStep;  // the next use; kAfterStep if the step has none
};

// Gaps that it does not name are spent resident.
struct Plan {
  Bytes limit = 0;  // on resident storages, that it was made for
  std::vector<Swap> swaps;
};

}  // namespace ebbtide
