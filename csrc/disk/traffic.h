#pragma once

#include "base/units.h"

namespace ebbtide {

// What one direction of a link has carried, and how long that kept it busy.
struct Traffic {
  Bytes bytes = 0;
  Seconds seconds = 0;  // without the waits that a cap on bandwidth imposes
  std::int64_t transfers = 0;
  Seconds processor_seconds = 0;

  // Less says little about the link.
  static constexpr Bytes kLeastMeasured = 16 * kMiB;
  double speed_or(double guess) const {
    return bytes >= kLeastMeasured ? static_cast<double>(bytes) / seconds : guess;
  }
};

}  // namespace ebbtide
