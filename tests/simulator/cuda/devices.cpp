// Devices, their contexts and their properties.
#include <dlfcn.h>

#include <atomic>
#include <cstdio>
#include <sstream>
#include <utility>

#include "simulator/cuda/context.h"

namespace ebbtide::sim {
namespace {

std::atomic<bool> driver_started = false;
std::atomic<unsigned> contexts = 0;  // a bit for each device
thread_local int this_threads_device = 0;
thread_local cudaError_t last_error = cudaSuccess;

// The list ends at the first entry that is no device's index.
int count_visible() {
  const int installed = machine()->config().devices;
  const char* list = std::getenv("CUDA_VISIBLE_DEVICES");
  if (list == nullptr) return installed;
  std::istringstream entries(list);
  int count = 0;
  for (int index = 0; entries >> index && index >= 0 && index < installed; entries.ignore()) {
    ++count;
  }
  return count;
}

cudaDeviceProp properties() {
  const Config config = machine()->config();
  const bool hopper = config.card == Card::kH100;
  cudaDeviceProp device{};
  std::snprintf(device.name, sizeof(device.name), "Emulated %s", hopper ? "H100" : "24 GB card");
  device.totalGlobalMem = config.total;
  device.major = hopper ? 9 : 8;
  device.minor = hopper ? 0 : 9;
  device.multiProcessorCount = hopper ? 132 : 142;
  device.maxThreadsPerMultiProcessor = hopper ? 2048 : 1536;
  device.maxBlocksPerMultiProcessor = hopper ? 32 : 24;
  device.sharedMemPerMultiprocessor = size_t{hopper ? 228U : 100U} << 10;
  device.sharedMemPerBlockOptin = device.sharedMemPerMultiprocessor - 1024;
  device.sharedMemPerBlock = 48 << 10;
  device.l2CacheSize = (hopper ? 50 : 96) << 20;
  device.memoryBusWidth = hopper ? 5120 : 384;
  device.regsPerBlock = device.regsPerMultiprocessor = 1 << 16;
  device.warpSize = 32;
  device.maxThreadsPerBlock = device.maxThreadsDim[0] = device.maxThreadsDim[1] = 1024;
  device.maxThreadsDim[2] = 64;
  device.maxGridSize[0] = INT32_MAX;
  device.maxGridSize[1] = device.maxGridSize[2] = UINT16_MAX;
  device.unifiedAddressing = device.canMapHostMemory = device.concurrentKernels = 1;
  device.asyncEngineCount = 2;
  return device;
}

int attribute(cudaDeviceAttr name) {
  const cudaDeviceProp device = properties();
  const std::initializer_list<std::pair<cudaDeviceAttr, size_t>> known = {
      {cudaDevAttrComputeCapabilityMajor, device.major},
      {cudaDevAttrComputeCapabilityMinor, device.minor},
      {cudaDevAttrMultiProcessorCount, device.multiProcessorCount},
      {cudaDevAttrWarpSize, device.warpSize},
      {cudaDevAttrMaxGridDimX, device.maxGridSize[0]},
      {cudaDevAttrMaxThreadsPerBlock, device.maxThreadsPerBlock},
      {cudaDevAttrMaxThreadsPerMultiProcessor, device.maxThreadsPerMultiProcessor},
      {cudaDevAttrMaxRegistersPerBlock, device.regsPerBlock},
      {cudaDevAttrMaxSharedMemoryPerBlock, device.sharedMemPerBlock},
      {cudaDevAttrMaxSharedMemoryPerBlockOptin, device.sharedMemPerBlockOptin},
      {cudaDevAttrMaxSharedMemoryPerMultiprocessor, device.sharedMemPerMultiprocessor},
      {cudaDevAttrGlobalMemoryBusWidth, device.memoryBusWidth},
      {cudaDevAttrL2CacheSize, device.l2CacheSize},
      {cudaDevAttrClockRate, 2'000'000},  // kHz
      {cudaDevAttrMemoryClockRate, 2'600'000},
  };
  for (const auto& [each, value] : known) {
    if (each == name) return static_cast<int>(value);
  }
  return 0;
}

template <typename Place, typename Value>
cudaError_t answer(Place* place, Value value) {
  *place = value;
  return cudaSuccess;
}

CUresult not_emulated() { return CUDA_ERROR_NOT_SUPPORTED; }

}  // namespace

int visible_devices() {
  static const int count = count_visible();
  driver_started = true;
  return count;
}

int current_device() { return this_threads_device; }

int use_device() {
  visible_devices();
  contexts |= 1U << this_threads_device;
  return this_threads_device;
}

cudaError_t fail(cudaError_t error) { return last_error = error; }

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
extern "C" {

bool sim_driver_started() { return driver_started; }
unsigned sim_contexts() { return contexts; }

cudaError_t cudaGetLastError() { return std::exchange(last_error, cudaSuccess); }
cudaError_t cudaPeekAtLastError() { return last_error; }
cudaError_t cudaDriverGetVersion(int* version) { return answer(version, CUDART_VERSION); }

cudaError_t cudaGetDeviceCount(int* count) {
  *count = visible_devices();
  return *count > 0 ? cudaSuccess : fail(cudaErrorNoDevice);
}

cudaError_t cudaGetDevice(int* device) {
  return visible_devices() > 0 ? answer(device, current_device()) : fail(cudaErrorNoDevice);
}

cudaError_t cudaSetDevice(int device) {
  if (device < 0 || device >= visible_devices()) return fail(cudaErrorInvalidDevice);
  this_threads_device = device;
  use_device();
  return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* result, int device) {
  if (device < 0 || device >= visible_devices()) return fail(cudaErrorInvalidDevice);
  *result = properties();
  result->pciBusID = device;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr name, int /*device*/) {
  return answer(value, attribute(name));
}

cudaError_t cudaDeviceCanAccessPeer(int* can, int /*device*/, int /*peer*/) {
  return answer(can, 0);
}

cudaError_t cudaDeviceGetPCIBusId(char* text, int size, int device) {
  std::snprintf(text, size, "0000:%02x:00.0", device);
  return cudaSuccess;
}

cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function,
                                             unsigned /*version*/, unsigned long long /*flags*/,
                                             cudaDriverEntryPointQueryResult* result) {
  *function = dlsym(RTLD_DEFAULT, name);
  if (*function == nullptr) *function = reinterpret_cast<void*>(&not_emulated);
  if (result != nullptr) *result = cudaDriverEntryPointSuccess;
  return cudaSuccess;
}

CUresult cuInit(unsigned /*flags*/) {
  return visible_devices() > 0 ? CUDA_SUCCESS : CUDA_ERROR_NO_DEVICE;
}

// NVRTC asks for the driver's private interface, and does without it.
CUresult cuGetExportTable(const void** /*table*/, const CUuuid* /*name*/) { return not_emulated(); }

CUresult cuDriverGetVersion(int* version) { return CUresult(cudaDriverGetVersion(version)); }
CUresult cuDeviceGetCount(int* count) { return CUresult(answer(count, visible_devices())); }
CUresult cuDeviceGet(CUdevice* device, int index) { return CUresult(answer(device, index)); }
CUresult cuCtxGetDevice(CUdevice* device) { return CUresult(cudaGetDevice(device)); }

// The driver numbers its attributes as the runtime does.
CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute name, CUdevice device) {
  return CUresult(cudaDeviceGetAttribute(value, static_cast<cudaDeviceAttr>(name), device));
}

CUresult cuGetErrorString(CUresult /*error*/, const char** text) {
  return CUresult(answer(text, "an error of the emulated driver"));
}

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned* flags, int* active) {
  *flags = 0;
  return CUresult(answer(active, static_cast<int>(contexts >> device & 1)));
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  contexts |= 1U << device;
  return CUresult(answer(context, reinterpret_cast<CUcontext>(&contexts)));
}

CUresult cuCtxGetCurrent(CUcontext* context) {
  const bool started = (contexts >> current_device() & 1) != 0;
  return CUresult(answer(context, started ? reinterpret_cast<CUcontext>(&contexts) : nullptr));
}

// NVML sees every device, and starts nothing.
int nvmlDeviceGetCount_v2(unsigned* count) { return answer(count, machine()->config().devices); }
int nvmlDeviceGetComputeRunningProcesses(void* /*device*/, unsigned* count, void* /*processes*/) {
  return answer(count, 0);
}

}  // extern "C"
// NOLINTEND(readability-inconsistent-declaration-parameter-name)

}  // namespace ebbtide::sim

EBBTIDE_SUCCEEDS(cuCtxGetLimit)
EBBTIDE_SUCCEEDS(cuCtxPopCurrent_v2)
EBBTIDE_SUCCEEDS(cuCtxPushCurrent_v2)
EBBTIDE_SUCCEEDS(cuCtxSetCurrent)
EBBTIDE_SUCCEEDS(cuCtxSetLimit)
EBBTIDE_SUCCEEDS(nvmlDeviceGetGpuFabricInfoV)
EBBTIDE_SUCCEEDS(nvmlDeviceGetHandleByPciBusId_v2)
EBBTIDE_SUCCEEDS(nvmlDeviceGetNvLinkRemoteDeviceType)
EBBTIDE_SUCCEEDS(nvmlDeviceGetNvLinkRemotePciInfo_v2)
EBBTIDE_SUCCEEDS(nvmlInit)
EBBTIDE_SUCCEEDS(nvmlInit_v2)
EBBTIDE_SUCCEEDS(nvmlShutdown)
EBBTIDE_SUCCEEDS(nvmlSystemGetCudaDriverVersion_v2)
