#pragma once

#include "plan/replays.h"

namespace ebbtide {

struct Prediction {
  Bytes peak = 0;       // of resident storages; above the plan's limit if it cannot hold
  Seconds seconds = 0;  // of a step, with all that follows
  Seconds stall = 0;
  Seconds replay = 0;
  Seconds interference_seconds = 0;  // from computing, by transfers
  Bytes swapped_out = 0;
  Bytes swapped_in = 0;
  Bytes recomputed = 0;
  Bytes disk_written = 0;  // from the host on to the disk, planned or spilled
  Bytes disk_read = 0;
  Bytes written = 0;    // the part of `swapped_out` that had no copy yet
  Bytes host_peak = 0;  // of the copies in the first tier below
  Bytes sliced = 0;     // by a forecast, beyond what its trace had in blocks already

  Seconds roomy() const { return seconds - stall - replay - interference_seconds; }
};

// Plays a steady-state step as the engine would: one queue a link and direction, bytes in flight
// counted as resident, loads in order of need and only into free room. It does not rescue.
Prediction simulate(const Folded& step, std::span<const Swap> swaps, const Limits& limits);

// How long each operator of that step waits.
std::vector<Seconds> simulate_stalls(const Folded& step, std::span<const Swap> swaps,
                                     const Limits& limits);

}  // namespace ebbtide
