#pragma once

#include "base/units.h"

namespace ebbtide {

// How a budget divides into a limit on large storages, and the rest. Sessions and forecasts both
// use it, so that a forecast says what a session would do.
//
//   limit = budget - headroom - overhead
struct BudgetModel {
  enum class Kind { kRam, kDevice };

  // Once this much is out of RAM, a session releases the libraries' unused code. Smaller transfers
  // are hidden anyway, and the code that is in use has to fault in again.
  static constexpr Bytes kShortageForCode = 256 * kMiB;

  Kind kind = Kind::kRam;
  Bytes overhead = 0;         // all that is not a large storage
  Bytes fixed_headroom = 0;   // for what grows between two measurements
  double headroom_share = 0;  // of the budget, for the gaps between a device's blocks
  Bytes released_code = 0;    // by how much the overhead is less than a new process's

  Bytes headroom(Bytes budget) const {
    return fixed_headroom + static_cast<Bytes>(headroom_share * static_cast<double>(budget));
  }
  Bytes limit(Bytes budget) const { return budget - headroom(budget) - overhead; }
  // The inverse, in whole MiB.
  Bytes budget_for(Bytes limit) const;
  // The budget to suggest for another run, where `enough` would just have done for this one.
  Bytes with_margin(Bytes enough) const;
};

// The most that one operator's tensors should take of the room that is left for it. The rest is a
// margin for the allocator's gaps.
inline Bytes operator_share(Bytes room) { return room / 4 * 3; }
// How far a limit may move from step to step without needing a new plan.
Bytes drift(Bytes limit);
// What to plan a step for: a little under the limit, unless the step fits without moving anything.
inline Bytes limit_to_plan_for(Bytes limit, Bytes peak) {
  return peak > limit ? limit - drift(limit) : limit;
}

}  // namespace ebbtide
