#pragma once

#include "plan/plan.h"

namespace ebbtide {

struct Prediction {
  Bytes peak = 0;       // of resident storages; above the plan's limit if it cannot hold
  Seconds seconds = 0;  // of a step, with its stalls
  Seconds stall = 0;
  Bytes swapped_out = 0;
  Bytes swapped_in = 0;
  int transfers = 0;
};

// Plays a steady-state step as the runtime would: one queue a direction, bytes in flight counted
// as resident, loads in order of need and only into free room. It does not rescue.
Prediction simulate(const Trace& trace, const TraceIndex& index, const Plan& plan,
                    const Machine& machine);

}  // namespace ebbtide
