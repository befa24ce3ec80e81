// An operator's results in hollow mode, where large tensors have no values.
#pragma once

#include "simulator/cuda_kernels/call.h"

namespace ebbtide::sim {

// Computes real values if every tensor is small and holds them. If not, it gives each result a hash
// of the operator and all of its inputs: a large one as its tag, and a small one of floating type,
// such as a loss, as numbers from 0.5 to 1. Small integers are zero.
void tag_results(const Call& call, Results results);

}  // namespace ebbtide::sim
