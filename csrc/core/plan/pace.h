#pragma once

#include <algorithm>

#include "trace/trace.h"

namespace ebbtide {

// When each operator is expected to start, and the step to end. It may allow for stalls.
using Pace = std::vector<Seconds>;

// The last position at or before `time`, or 0.
inline OpIndex position_at(const Pace& pace, Seconds time) {
  const auto after = std::ranges::upper_bound(pace, time) - pace.begin();
  return static_cast<OpIndex>(std::max<std::ptrdiff_t>(after - 1, 0));
}

// The first position at or after `time`, or the step's end.
inline OpIndex position_from(const Pace& pace, Seconds time) {
  return static_cast<OpIndex>(std::lower_bound(pace.begin(), pace.end() - 1, time) - pace.begin());
}

}  // namespace ebbtide
