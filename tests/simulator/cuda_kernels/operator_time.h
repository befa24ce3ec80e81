#pragma once

#include "simulator/cuda_kernels/call.h"

namespace ebbtide::sim {

// How long the call occupies the device. Each launch past the first adds a kernel's latency.
double operator_seconds(Card card, const Call& call, Results results, const Footprint& footprint,
                        int launches);

}  // namespace ebbtide::sim
