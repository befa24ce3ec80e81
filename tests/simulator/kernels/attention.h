// CUDA's fused attention kernels (flash, memory-efficient and cuDNN's), as plain arithmetic.
#pragma once

#include "simulator/kernels/signature.h"

namespace ebbtide::sim {

// Forward or backward.
bool is_fused_attention(const Signature& signature);

// Returns the results, with None for those that carry no values. Dropout's seed travels to the
// backward pass in the result that holds CUDA's.
c10::Stack attend(const Signature& signature, const Arguments& arguments, uint64_t seed);

}  // namespace ebbtide::sim
