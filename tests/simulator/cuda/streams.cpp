// Streams and events.
#include "simulator/cuda/context.h"

struct CUevent_st {
  int device;
  bool timed;
  // Under the machine's lock.
  std::optional<ebbtide::sim::Event> recorded;
};

namespace ebbtide::sim {
namespace {

bool is_default(cudaStream_t stream) {
  return stream == nullptr || stream == cudaStreamLegacy || stream == cudaStreamPerThread;
}

Event version_of(cudaEvent_t event) { return event->recorded.value_or(Event{}); }

cudaError_t readiness(bool ready) { return ready ? cudaSuccess : cudaErrorNotReady; }

}  // namespace

int device_of(cudaStream_t stream) { return is_default(stream) ? use_device() : stream->device; }

StreamId id_of(cudaStream_t stream) {
  if (is_default(stream)) return static_cast<StreamId>(use_device());
  const auto locked = machine().lock();
  if (!stream->id) stream->id = locked->timeline().create_stream(stream->device);
  return *stream->id;
}

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
extern "C" {

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0;
  *greatest = -5;
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned /*flags*/, int priority) {
  *stream = new CUstream_st{use_device(), priority, std::nullopt};
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned flags) {
  return cudaStreamCreateWithPriority(stream, flags, 0);
}

cudaError_t cudaStreamCreate(cudaStream_t* stream) { return cudaStreamCreateWithFlags(stream, 0); }

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  delete stream;
  return cudaSuccess;
}

cudaError_t cudaStreamGetPriority(cudaStream_t stream, int* priority) {
  *priority = is_default(stream) ? 0 : stream->priority;
  return cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t /*stream*/, cudaStreamCaptureStatus* status) {
  *status = machine()->capturing ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
  return cudaSuccess;
}

CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus* status) {
  return CUresult(
      cudaStreamIsCapturing(stream, reinterpret_cast<cudaStreamCaptureStatus*>(status)));
}

// Its name and its later parameters differ between CUDA's versions.
#if CUDART_VERSION >= 13000
cudaError_t get_capture_info(cudaStream_t, cudaStreamCaptureStatus*,
                             unsigned long long*) asm("cudaStreamGetCaptureInfo");
#else
cudaError_t get_capture_info(cudaStream_t, cudaStreamCaptureStatus*,
                             unsigned long long*) asm("cudaStreamGetCaptureInfo_v2");
#endif
cudaError_t get_capture_info(cudaStream_t stream, cudaStreamCaptureStatus* status,
                             unsigned long long* capture) {
  if (capture != nullptr) *capture = 1;
  return cudaStreamIsCapturing(stream, status);
}

cudaError_t cudaStreamQuery(cudaStream_t stream) {
  const StreamId id = id_of(stream);
  const auto locked = machine().lock();
  return readiness(locked->timeline().query(locked->timeline().record(id)));
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  const StreamId id = id_of(stream);
  machine()->timeline().synchronize(id);
  return cudaSuccess;
}

cudaError_t cudaDeviceSynchronize() {
  const int device = use_device();
  machine()->timeline().synchronize_device(device);
  return cudaSuccess;
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned /*flags*/) {
  use_device();
  const StreamId id = id_of(stream);
  const auto locked = machine().lock();
  locked->timeline().wait(id, version_of(event));
  return cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned flags) {
  *event = new CUevent_st{use_device(), (flags & cudaEventDisableTiming) == 0, std::nullopt};
  return cudaSuccess;
}

cudaError_t cudaEventCreate(cudaEvent_t* event) { return cudaEventCreateWithFlags(event, 0); }

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  use_device();
  delete event;
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  use_device();
  if (device_of(stream) != event->device) return fail(cudaErrorInvalidResourceHandle);
  const StreamId id = id_of(stream);
  const auto locked = machine().lock();
  event->recorded = locked->timeline().record(id);
  return cudaSuccess;
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned /*flags*/) {
  return cudaEventRecord(event, stream);
}

// This and the next are the only calls on an event that start no context.
cudaError_t cudaEventQuery(cudaEvent_t event) {
  const auto locked = machine().lock();
  return readiness(locked->timeline().query(version_of(event)));
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  const auto locked = machine().lock();
  locked->timeline().synchronize(version_of(event));
  return cudaSuccess;
}

cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t end) {
  use_device();
  const auto locked = machine().lock();
  for (cudaEvent_t event : {start, end}) {
    if (!event->timed || !event->recorded) return fail(cudaErrorInvalidResourceHandle);
    if (!locked->timeline().query(*event->recorded)) return cudaErrorNotReady;
  }
  *milliseconds = static_cast<float>(1e3 * (end->recorded->time - start->recorded->time));
  return cudaSuccess;
}

}  // extern "C"
// NOLINTEND(readability-inconsistent-declaration-parameter-name)

}  // namespace ebbtide::sim

EBBTIDE_SUCCEEDS(cudaThreadExchangeStreamCaptureMode)
EBBTIDE_SUCCEEDS(cuStreamGetCtx)
