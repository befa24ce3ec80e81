#pragma once

#include "plan/replays.h"

namespace ebbtide {

struct Prediction {
  Bytes peak = 0;       // of resident storages; above the plan's limit if it cannot hold
  Seconds seconds = 0;  // of a step, with all that follows
  Seconds stall = 0;
  Seconds replay = 0;
  Seconds stolen = 0;  // from computing, by transfers
  Bytes swapped_out = 0;
  Bytes swapped_in = 0;
  Bytes recomputed = 0;

  Seconds roomy() const { return seconds - stall - replay - stolen; }
};

// Plays a steady-state step as the runtime would: one queue a direction, bytes in flight counted
// as resident, loads in order of need and only into free room. It does not rescue.
Prediction simulate(const Folded& step, std::span<const Swap> swaps, const Limits& limits);

}  // namespace ebbtide
