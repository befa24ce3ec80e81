#include <c10/core/impl/DeviceGuardImplInterface.h>

#include "simulator/private_use/backend.h"

namespace ebbtide::sim {
namespace {

thread_local StreamId this_threads_stream = kDefaultStream;

c10::Stream torch_stream(StreamId stream) {
  return c10::Stream(c10::Stream::UNSAFE, torch_device(), static_cast<c10::StreamId>(stream));
}

Event record_on(const c10::Stream& stream) {
  return machine()->timeline().record(stream_id(stream));
}
bool query(const Event& event) { return machine()->timeline().query(event); }

void wait(const c10::Stream& stream, const Event& event) {
  machine()->timeline().wait(stream_id(stream), event);
}

class Guard final : public c10::impl::DeviceGuardImplInterface {
 public:
  c10::DeviceType type() const override { return kDeviceType; }
  c10::DeviceIndex deviceCount() const noexcept override { return 1; }
  c10::Device getDevice() const override { return torch_device(); }
  void uncheckedSetDevice(c10::Device /*chosen*/) const noexcept override {}

  void setDevice(c10::Device chosen) const override {
    TORCH_CHECK(chosen.index() <= 0, "there is no ", chosen, "; use sim:0");
  }

  c10::Device exchangeDevice(c10::Device chosen) const override {
    setDevice(chosen);
    return torch_device();
  }

  c10::Stream getStream(c10::Device /*of*/) const override {
    return torch_stream(this_threads_stream);
  }

  c10::Stream getDefaultStream(c10::Device /*of*/) const override {
    return torch_stream(kDefaultStream);
  }

  // As on CUDA, a new stream is the next of a pool of 32.
  c10::Stream getNewStream(c10::Device /*of*/, int /*priority*/) const override {
    const std::lock_guard lock(mutex_);
    StreamId& stream = pool_[streams_given_++ % pool_.size()];
    if (stream == kDefaultStream) stream = machine()->timeline().create_stream();
    return torch_stream(stream);
  }

  c10::Stream getStreamFromGlobalPool(c10::Device of, bool /*urgent*/) const override {
    return getNewStream(of, 0);
  }

  c10::Stream exchangeStream(c10::Stream stream) const override {
    return torch_stream(std::exchange(this_threads_stream, stream_id(stream)));
  }

  bool queryStream(const c10::Stream& stream) const override { return query(record_on(stream)); }

  void synchronizeStream(const c10::Stream& stream) const override {
    machine()->timeline().synchronize(stream_id(stream));
  }

  void synchronizeDevice(c10::DeviceIndex /*index*/) const override {
    machine()->timeline().synchronize_device(0);
  }

  // NOLINTBEGIN(modernize-use-override): the oldest torch has neither.
  bool isStreamCapturing(const c10::Stream& /*stream*/) const { return machine()->capturing; }

  void waitStream(const c10::Stream& stream, const c10::Stream& other) const {
    wait(stream, record_on(other));
  }
  // NOLINTEND(modernize-use-override)

  void recordDataPtrOnStream(const c10::DataPtr& data, const c10::Stream& stream) const override {
    device_allocator()->recordStream(data, stream);
  }

  void record(void** event, const c10::Stream& stream, c10::DeviceIndex /*index*/,
              c10::EventFlag /*flag*/) const override {
    Event point = record_on(stream);
    const std::lock_guard lock(mutex_);
    if (*event == nullptr) *event = new Event;
    *static_cast<Event*>(*event) = std::move(point);
  }

  void destroyEvent(void* event, c10::DeviceIndex /*index*/) const noexcept override {
    delete static_cast<Event*>(event);
  }

  void block(void* event, const c10::Stream& stream) const override {
    wait(stream, version_of(event));
  }

  bool queryEvent(void* event) const override { return query(version_of(event)); }
  void synchronizeEvent(void* event) const override {
    const Event version = version_of(event);
    machine()->timeline().synchronize(version);
  }

  double elapsedTime(void* start, void* end, c10::DeviceIndex /*index*/) const override {
    TORCH_CHECK(start != nullptr && end != nullptr && queryEvent(start) && queryEvent(end),
                "both events must be recorded and complete; synchronise the later one first");
    return 1e3 * (version_of(end).time - version_of(start).time);
  }

 private:
  Event version_of(void* event) const {
    const std::lock_guard lock(mutex_);
    return event == nullptr ? Event{} : *static_cast<Event*>(event);
  }

  // Guards the pool and every event. Taken before the machine's lock.
  mutable std::mutex mutex_;
  mutable std::array<StreamId, 32> pool_{};
  mutable size_t streams_given_ = 0;
};

}  // namespace

StreamId current_stream() { return this_threads_stream; }

StreamId stream_id(const c10::Stream& stream) {
  TORCH_CHECK(stream.device_type() == kDeviceType, stream, " is not a stream of sim");
  return static_cast<StreamId>(stream.id());
}

void register_guard() {
  const c10::impl::DeviceGuardImplRegistrar registrar(kDeviceType, new Guard);
}

}  // namespace ebbtide::sim
