#pragma once

#include "trace/trace.h"

namespace ebbtide {

// One measurement is noisy, so operators of one kind and size each get the median of their replay
// times. `stolen` is what transfers took from the step's operators, and is taken back out.
void settle_times(Trace& trace, Seconds stolen);

}  // namespace ebbtide
