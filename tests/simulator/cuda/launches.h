#pragma once

#include "simulator/cuda/context.h"

namespace ebbtide::sim {

// Every route by which a kernel reaches a stream ends here. Only the driver's routes tell
// which kernel it is.
cudaError_t launch_opaque(cudaStream_t stream, CUfunction kernel = nullptr,
                          void** arguments = nullptr);

}  // namespace ebbtide::sim
