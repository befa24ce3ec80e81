#pragma once

#include "base/units.h"

namespace ebbtide {

// How long some queued work takes, which may become known only later.
class Timing {
 public:
  virtual ~Timing() = default;

  // The best figure so far.
  virtual Seconds seconds() = 0;
  // Waits for the measurements under way.
  virtual Seconds settled_seconds() = 0;
};

}  // namespace ebbtide
