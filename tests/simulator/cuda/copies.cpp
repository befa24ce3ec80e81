// Copies and fills.
#include <cstring>

#include "simulator/cuda/context.h"
#include "simulator/cuda/operator_scope.h"

namespace ebbtide::sim {
namespace {

bool on_device(const void* data) {
  return machine()->memory().find({data, 1}).space == Space::kDevice;
}

cudaMemcpyKind infer_kind(const void* to, const void* from) {
  if (on_device(to)) return on_device(from) ? cudaMemcpyDeviceToDevice : cudaMemcpyHostToDevice;
  return on_device(from) ? cudaMemcpyDeviceToHost : cudaMemcpyHostToHost;
}

Direction direction_of(cudaMemcpyKind kind) {
  if (kind == cudaMemcpyHostToDevice) return Direction::kHostToDevice;
  return kind == cudaMemcpyDeviceToHost ? Direction::kDeviceToHost : Direction::kDeviceToDevice;
}

}  // namespace

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
extern "C" {

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t size, cudaMemcpyKind kind,
                            cudaStream_t stream) {
  if (size == 0) return cudaSuccess;
  if (kind == cudaMemcpyDefault) kind = infer_kind(to, from);
  if (kind == cudaMemcpyHostToHost) {
    std::memmove(to, from, size);
    return cudaSuccess;
  }
  if (OperatorScope::inside_whole()) {
    // The operator's kernels computed nothing, so what it reads back is zeros.
    if (kind == cudaMemcpyDeviceToHost) std::memset(to, 0, size);
    ++OperatorScope::innermost()->launches;
    return cudaSuccess;
  }
  const StreamId id = id_of(stream);
  try {
    machine()->copy(id, direction_of(kind), to, from, size);
  } catch (const CopyFailed&) {
    return fail(cudaErrorInvalidValue);
  }
  return cudaSuccess;
}

cudaError_t cudaMemcpy(void* to, const void* from, size_t size, cudaMemcpyKind kind) {
  const cudaError_t result = cudaMemcpyAsync(to, from, size, kind, nullptr);
  return result == cudaSuccess ? cudaStreamSynchronize(nullptr) : result;
}

cudaError_t cudaMemcpyPeerAsync(void* to, int /*target*/, const void* from, int /*source*/,
                                size_t size, cudaStream_t stream) {
  return cudaMemcpyAsync(to, from, size, cudaMemcpyDeviceToDevice, stream);
}

cudaError_t cudaMemsetAsync(void* data, int value, size_t size, cudaStream_t stream) {
  if (OperatorScope::inside_whole()) {
    ++OperatorScope::innermost()->launches;
    return cudaSuccess;
  }
  const StreamId id = id_of(stream);
  machine()->fill(id, {data, size}, value);
  return cudaSuccess;
}

cudaError_t cudaMemset(void* data, int value, size_t size) {
  return cudaMemsetAsync(data, value, size, nullptr);
}

}  // extern "C"
// NOLINTEND(readability-inconsistent-declaration-parameter-name)

}  // namespace ebbtide::sim

EBBTIDE_SUCCEEDS(cudaMemcpyToSymbol)
