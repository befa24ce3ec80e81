#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/InferenceMode.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include "backends/device/device.h"
#include "thread_flag.h"

namespace ebbtide {

// Addresses from here on are not canonical on any processor, so a kernel that is given one faults.
inline constexpr std::uint64_t kNowhere = 0xebb7'8000'0000'0000;

// An accelerator through torch's device-generic interfaces alone.
class TorchDevice final : public Device {
 public:
  explicit TorchDevice(c10::Device device);

  c10::Device id() const { return id_; }
  bool is(c10::Device other) const;  // with no index, that is the current one
  bool capturing() const;            // a graph, on the current stream
  // Whether the memory came from the device's allocator, and nothing else has a say in it.
  bool allocated(const c10::DataPtr& pointer) const;
  static std::unique_ptr<Buffer> take(c10::DataPtr pointer);
  static c10::DataPtr give(std::unique_ptr<Buffer> buffer);
  // A storage over memory that it does not own.
  c10::Storage borrow(std::byte* data, Bytes size, void* context = nullptr) const;
  // For a tensor of any size that is asked only for its shape.
  c10::Storage borrow_nothing() const;
  at::Tensor new_tensor(caffe2::TypeMeta dtype) const;

  std::string name() const override { return id_.str(); }
  StreamId current_stream() const override;
  StreamId out_stream() const override { return out_; }
  StreamId in_stream() const override { return in_; }
  StreamId check_stream() const override { return check_; }
  using Device::record_event;
  DeviceEventPtr record_event(StreamId stream, Timed timed) override;
  void copy_to_host(const Copy& copy, StreamId stream) override;
  void copy_from_host(const Copy& copy, StreamId stream) override;
  void copy_within(std::span<const Copy> copies, StreamId stream) override;
  void sum_rows(std::byte* from, const Rows& rows, std::byte* sums, StreamId stream) override;
  std::unique_ptr<Buffer> allocate(Bytes size) override;
  DeviceMemory memory() const override;
  Bytes vacant() const override;
  void empty_cache() override;
  std::shared_ptr<SlabSource> pinned_memory() override;
  // By unified addressing, which CUDA has on every 64-bit system.
  bool maps_pinned_memory() const override { return id_.is_cuda(); }

 private:
  at::Tensor on_device(std::byte* data, Bytes size) const;

  const c10::Device id_;
  const c10::impl::VirtualGuardImpl backend_;
  c10::DeviceAllocator* allocator_ = nullptr;
  c10::DeleterFnPtr deleter_ = nullptr;
  StreamId out_{};
  StreamId in_{};
  StreamId check_{};
};

// While one lives, this thread's operators go straight to their kernels: past autograd, autocast,
// and any mode or transform in force.
class Undisturbed {
 public:
  Undisturbed();

 private:
  c10::InferenceMode ordinary_tensors_{false};
  c10::impl::ForceDispatchKeyGuard direct_;
};

// Likewise, and the hooks ignore them: they are the engine's own, perhaps under its lock.
class EngineWork : public ThreadFlag<EngineWork> {
  Undisturbed undisturbed_;
};

}  // namespace ebbtide
