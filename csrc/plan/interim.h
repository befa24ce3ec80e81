#pragma once

#include "plan/planner.h"
#include "plan/simulator.h"

namespace ebbtide {

// Pieces do not fill their slabs.
inline Bytes pinned_for(Bytes copies) { return copies + copies / 8; }
inline Bytes copies_in(Bytes pinned) { return pinned / 9 * 8; }

// Pinning the host memory for a plan's swaps can take as long as ten steps. Until that is done,
// an *interim* plan makes do with `limits.pinned`, and recomputes more.
//
// Returns none if it would be faster to pin all that `best` needs at once, or if nothing else fits.
std::optional<Plan> make_interim_plan(const Trace& trace, const Limits& limits,
                                      const Prediction& best, const std::stop_token& stop = {},
                                      Effort effort = Effort::kFull);

}  // namespace ebbtide
