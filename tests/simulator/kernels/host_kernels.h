#pragma once

#include "simulator/kernels/signature.h"

namespace ebbtide::sim {

// Does a device kernel's work with the CPU's kernels, inside an OnHost. Replaces the arguments,
// which are aliases, by the results. If `widens`, 16-bit inputs are computed in float32, and
// the results may be too.
void compute_on_host(const c10::OperatorHandle& op, const Signature& signature, c10::Stack& stack,
                     uint64_t seed, bool widens);

// The seed for one random operator, from the device generator's state before it.
uint64_t seed_at(const at::Generator& generator);

}  // namespace ebbtide::sim
