// What the stand-ins for CUDA's runtime, its driver, cuBLAS, NCCL and NVML share.
#pragma once

#include <cuda.h>
#include <cuda_runtime_api.h>

#include "simulator/core/shared_machine.h"

struct CUstream_st {
  int device;
  int priority;
  // Given at first use: torch makes a pool of many, and each makes every vector clock longer.
  std::optional<ebbtide::sim::StreamId> id;
};

// A function that has no effect here, and reports success whatever its arguments.
#define EBBTIDE_SUCCEEDS(name)                 \
  extern "C" int succeeds_##name() asm(#name); \
  int succeeds_##name() { return 0; }

namespace ebbtide::sim {

// Starts the driver, which reads CUDA_VISIBLE_DEVICES once.
int visible_devices();
// This thread's.
int current_device();
// As current_device(), and starts a context there, as most calls do.
int use_device();

// Sets this thread's last error, and returns it.
cudaError_t fail(cudaError_t error);

int device_of(cudaStream_t stream);
StreamId id_of(cudaStream_t stream);

}  // namespace ebbtide::sim
