#pragma once

#include <map>

#include "base/units.h"

namespace ebbtide::os {

// Tells when every other thread has left the short call that it may have been in at `begin`: it
// has since been seen asleep, has ended, or has run for a millisecond. Not thread-safe.
class GracePeriod {
 public:
  void begin();
  bool is_over();

 private:
  std::map<int, Seconds> pending_;  // each thread's processor time at the beginning, by its id
  bool listed_ = true;              // false if the threads are not known yet
};

}  // namespace ebbtide::os
