#pragma once

#include "trace/trace.h"

namespace ebbtide {

// One measurement is noisy, so operators of one kind and size each get the median of their replay
// times. `interference_seconds` is what transfers took from the step's operators, and is taken back
// out.
void settle_times(Trace& trace, Seconds interference_seconds);

// The seconds that computing loses for each second of I/O. No thread's processor time shows them:
// they go to memory bandwidth and interrupts, and in a virtual machine to the host's own copying.
// So it compares operators of one kind and size that ran with and without I/O beside them.
class Interference {
 public:
  void learn(const Trace& trace);
  double share() const;

 private:
  Seconds lost_ = 0;
  Seconds evidence_ = 0;
  double variance_ = 0;  // of `lost_`
};

}  // namespace ebbtide
