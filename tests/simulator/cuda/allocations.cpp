// Device memory, pinned memory, and the virtual memory behind expandable segments.
#include <memory>

#include "simulator/cuda/context.h"

namespace ebbtide::sim {
namespace {

cudaError_t allocate(void** data, Space space, size_t size) {
  const int device = use_device();
  *data = size == 0 ? nullptr : machine()->malloc(space, device, size);
  return *data != nullptr || size == 0 ? cudaSuccess : fail(cudaErrorMemoryAllocation);
}

cudaError_t release(void* data, Space space) {
  use_device();
  if (data == nullptr) return cudaSuccess;
  const auto locked = machine().lock();
  const Mapping mapping = locked->memory().find({data, 1});
  if (mapping.space != space || mapping.span.data != data) return fail(cudaErrorInvalidValue);
  locked->free(data);
  return cudaSuccess;
}

// What a handle of the driver's stands for.
struct Pages {
  int device;
  size_t size;
};

Span span_at(CUdeviceptr address, size_t size) { return {reinterpret_cast<void*>(address), size}; }
Pages* pages_of(CUmemGenericAllocationHandle handle) { return reinterpret_cast<Pages*>(handle); }

}  // namespace

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
extern "C" {

cudaError_t cudaMalloc(void** data, size_t size) { return allocate(data, Space::kDevice, size); }
cudaError_t cudaFree(void* data) { return release(data, Space::kDevice); }

cudaError_t cudaHostAlloc(void** data, size_t size, unsigned /*flags*/) {
  return allocate(data, Space::kPinned, size);
}

cudaError_t cudaMallocHost(void** data, size_t size) { return cudaHostAlloc(data, size, 0); }
cudaError_t cudaFreeHost(void* data) { return release(data, Space::kPinned); }

cudaError_t cudaHostRegister(void* data, size_t size, unsigned /*flags*/) {
  use_device();
  return machine()->pin({data, size}) ? cudaSuccess : fail(cudaErrorMemoryAllocation);
}

cudaError_t cudaHostUnregister(void* data) { return release(data, Space::kPinned); }

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  const int device = use_device();
  const auto locked = machine().lock();
  *free = locked->memory().free_bytes(device);
  *total = locked->config().total;
  return cudaSuccess;
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* result, const void* data) {
  const Mapping mapping = machine()->memory().find({data, 1});
  *result = {};
  result->type = cudaMemoryTypeUnregistered;
  if (mapping.space == Space::kUnknown) return cudaSuccess;
  result->type = mapping.space == Space::kDevice ? cudaMemoryTypeDevice : cudaMemoryTypeHost;
  result->device = mapping.device;
  result->devicePointer = const_cast<void*>(data);
  if (mapping.space == Space::kPinned) result->hostPointer = result->devicePointer;
  return cudaSuccess;
}

CUresult cuMemGetAllocationGranularity(size_t* size, const CUmemAllocationProp* /*kind*/,
                                       CUmemAllocationGranularity_flags /*option*/) {
  *size = size_t{2} << 20;
  return CUDA_SUCCESS;
}

CUresult cuMemAddressReserve(CUdeviceptr* address, size_t size, size_t /*alignment*/,
                             CUdeviceptr /*hint*/, unsigned long long /*flags*/) {
  const int device = use_device();
  *address = reinterpret_cast<CUdeviceptr>(machine()->memory().map(Space::kDevice, device, size));
  return *address != 0 ? CUDA_SUCCESS : CUDA_ERROR_OUT_OF_MEMORY;
}

CUresult cuMemAddressFree(CUdeviceptr address, size_t size) {
  machine()->memory().unmap(span_at(address, size).data);
  return CUDA_SUCCESS;
}

CUresult cuMemCreate(CUmemGenericAllocationHandle* handle, size_t size,
                     const CUmemAllocationProp* kind, unsigned long long /*flags*/) {
  const int device = kind->location.id;
  if (!machine()->memory().charge(Space::kDevice, device, size)) return CUDA_ERROR_OUT_OF_MEMORY;
  *handle = reinterpret_cast<CUmemGenericAllocationHandle>(new Pages{device, size});
  return CUDA_SUCCESS;
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
  const std::unique_ptr<Pages> pages(pages_of(handle));
  machine()->memory().refund(Space::kDevice, pages->device, pages->size);
  return CUDA_SUCCESS;
}

CUresult cuMemMap(CUdeviceptr address, size_t size, size_t /*offset*/,
                  CUmemGenericAllocationHandle /*handle*/, unsigned long long /*flags*/) {
  machine()->back(span_at(address, size));
  return CUDA_SUCCESS;
}

// Unlike cudaFree, it waits for nothing.
CUresult cuMemUnmap(CUdeviceptr address, size_t size) {
  machine()->unback(span_at(address, size));
  return CUDA_SUCCESS;
}

}  // extern "C"
// NOLINTEND(readability-inconsistent-declaration-parameter-name)

}  // namespace ebbtide::sim

EBBTIDE_SUCCEEDS(cuMemSetAccess)
