#include "plan/link_timeline.h"

#include <algorithm>

namespace ebbtide {

Seconds LinkTimeline::end(Seconds from, Seconds length) const {
  Seconds at = from;
  for (const Seconds base : {0.0, period_}) {
    auto next = busy_.upper_bound(at);
    if (next != busy_.begin()) at = std::max(at, std::prev(next)->second);
    for (;; ++next) {
      const Seconds idle = (next == busy_.end() ? period_ : next->first) - at;
      if (length <= idle) return base + at + length;
      length -= idle;
      if (next == busy_.end()) break;
      at = next->second;
    }
    at = 0;
  }
  return std::numeric_limits<Seconds>::infinity();
}

void LinkTimeline::reserve(Seconds from, Seconds to) {
  const auto merge = [&](Seconds first, Seconds last) {
    auto next = busy_.upper_bound(first);
    if (next != busy_.begin() && std::prev(next)->second >= first) first = (--next)->first;
    for (; next != busy_.end() && next->first <= last; next = busy_.erase(next)) {
      last = std::max(last, next->second);
    }
    busy_.emplace(first, last);
  };
  merge(from, std::min(to, period_));
  if (to > period_) merge(0, std::min(to - period_, period_));
}

}  // namespace ebbtide
