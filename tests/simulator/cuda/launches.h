#pragma once

#include "simulator/cuda/context.h"

namespace ebbtide::sim {

// Every route by which a kernel reaches a stream ends here.
cudaError_t launch_opaque(cudaStream_t stream);

}  // namespace ebbtide::sim
