// An operator's real values, written into the tensors that torch's CUDA code allocated.
#pragma once

#include "simulator/cuda_kernels/call.h"

namespace ebbtide::sim {

// A result whose shape depends on values is replaced, since torch's code read back zeros.
void compute_results(const Call& call, Results results);

// For an operator that failed part of the way: what it updates in place may be half done.
void spoil_updated_arguments(const Call& call);

}  // namespace ebbtide::sim
