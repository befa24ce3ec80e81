#pragma once

#include <map>

#include "base/units.h"

namespace ebbtide {

// When one direction of a link is busy, in a step that repeats. In whatever order a queue is
// served, one more transfer adds to its work just in the idle moments after that transfer's start.
class LinkTimeline {
 public:
  explicit LinkTimeline(Seconds period) : period_(period) {}

  // When the idle moments from `from` on add up to `length`. That may be in the next step, and is
  // infinity if it is later still.
  Seconds end(Seconds from, Seconds length) const;
  void reserve(Seconds from, Seconds to);

 private:
  const Seconds period_;
  std::map<Seconds, Seconds> busy_;  // from and to, apart from each other
};

}  // namespace ebbtide
