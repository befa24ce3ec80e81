#pragma once

#include "simulator/cuda/context.h"

namespace ebbtide::sim {

// Every route by which a kernel reaches a stream ends here. Without `kernel`, its
// arguments are not known.
cudaError_t launch_opaque(cudaStream_t stream, CUfunction kernel = nullptr,
                          void** arguments = nullptr);

}  // namespace ebbtide::sim
