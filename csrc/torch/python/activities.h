// Shows what the engine does to torch.profiler, and to a thread that reports long waits.
#pragma once

#include "engine/steps/step_timeline.h"

namespace ebbtide {

// The Observer of every session.
std::shared_ptr<void> observe_activity(Activity activity, Bytes size);

// For the whole process. Reading them takes none of an engine's locks, which a stall holds.
struct Waits {
  Seconds stalled = 0;  // with the stall in progress
  Bytes awaited = 0;    // by the stalls that have ended
};
Waits waits_so_far();

}  // namespace ebbtide
