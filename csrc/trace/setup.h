#pragma once

#include "trace/trace.h"

namespace ebbtide {

// A session's first step also builds the model and the optimizer's state. This guesses what the
// second is like: it lacks those operators, and starts with their results.
Trace without_setup(Trace first);

}  // namespace ebbtide
