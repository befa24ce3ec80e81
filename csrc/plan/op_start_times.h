#pragma once

#include <algorithm>

#include "trace/trace.h"

namespace ebbtide {

// When each operator is expected to start, and the step to end. It may allow for stalls.
using OpStartTimes = std::vector<Seconds>;

// The last position at or before `time`, or 0.
inline OpIndex position_at(const OpStartTimes& start_times, Seconds time) {
  const auto after = std::ranges::upper_bound(start_times, time) - start_times.begin();
  return static_cast<OpIndex>(std::max<std::ptrdiff_t>(after - 1, 0));
}

// The first position at or after `time`, or the step's end.
inline OpIndex position_from(const OpStartTimes& start_times, Seconds time) {
  return static_cast<OpIndex>(std::lower_bound(start_times.begin(), start_times.end() - 1, time) -
                              start_times.begin());
}

}  // namespace ebbtide
