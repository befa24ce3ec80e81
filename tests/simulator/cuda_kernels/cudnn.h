// cuDNN is not emulated. These take the place of torch's code for the operators that call it.
#pragma once

#include "simulator/cuda_kernels/call.h"

namespace ebbtide::sim {

// Allocates what torch's code would, and returns the results with no values.
using StandIn = c10::Stack (*)(Call& call);

// Null for an operator whose own code can run.
StandIn find_stand_in(const Signature& signature);

}  // namespace ebbtide::sim
