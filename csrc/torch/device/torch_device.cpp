#include "device/torch_device.h"

#include <ATen/Context.h>
#include <ATen/ops/_foreach_copy.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/sum.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/Event.h>
#include <c10/core/StreamGuard.h>

#include "compat.h"
#include "cpu/storages.h"
#include "device/kernel_errors.h"
#include "device/pinned_slabs.h"

namespace ebbtide {
namespace {

c10::Stream stream_on(c10::Device device, StreamId stream) {
  const c10::Device own(device.type(), static_cast<c10::DeviceIndex>(stream.device));
  return c10::Stream(c10::Stream::UNSAFE, own, stream.id);
}

StreamId id_of(c10::Stream stream) { return {stream.id(), stream.device_index()}; }

// A thread that has set no device, such as the disk's, would start a context on the first one:
// either in the driver's call, or when torch 2.11 sets that device back. A guard sets it back only
// if it has a context, so every call is made under one.
class TorchEvent final : public DeviceEvent {
 public:
  TorchEvent(c10::Device device, StreamId stream, bool timed)
      : device_(device),
        event_(device.type(), timed ? compat::kTimedEvent : c10::EventFlag::PYTORCH_DEFAULT) {
    const c10::DeviceGuard here(device_);
    event_.record(stream_on(device, stream));
  }

  ~TorchEvent() override {
    try {
      const c10::DeviceGuard here(device_);
      const c10::Event dying = std::move(event_);
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch)
      // The driver has shut down.
    }
  }

  bool reached() const override {
    const c10::DeviceGuard here(device_);
    return event_.query();
  }

  void block(StreamId stream) const override {
    const c10::DeviceGuard here(device_);
    event_.block(stream_on(device_, stream));
  }

  void synchronize() const override {
    const c10::DeviceGuard here(device_);
    event_.synchronize();
  }

  Seconds since(const DeviceEvent& earlier) const override {
    const c10::DeviceGuard here(device_);
    return static_cast<const TorchEvent&>(earlier).event_.elapsedTime(event_) / 1000;
  }

 private:
  const c10::Device device_;
  c10::Event event_;
};

class TorchBuffer final : public Buffer {
 public:
  explicit TorchBuffer(c10::DataPtr memory) : pointer(std::move(memory)) {}

  std::byte* data() const override { return static_cast<std::byte*>(pointer.get()); }

  void share_with(StreamId stream) override {
    const c10::Device device = pointer.device();
    c10::getDeviceAllocator(device.type())->recordStream(pointer, stream_on(device, stream));
  }

  c10::DataPtr pointer;
};

at::Tensor on_host(std::byte* data, Bytes size) {
  auto tensor = at::detail::make_tensor<c10::TensorImpl>(borrow({data, size}),
                                                         c10::DispatchKeySet(c10::DispatchKey::CPU),
                                                         caffe2::TypeMeta::Make<std::uint8_t>());
  tensor.unsafeGetTensorImpl()->set_sizes_contiguous({size});
  return tensor;
}

c10::impl::LocalDispatchKeySet direct_keys() {
  c10::impl::LocalDispatchKeySet keys = c10::impl::tls_local_dispatch_key_set();
  keys.included_ = c10::default_included_set;
  keys.excluded_ = c10::default_excluded_set | c10::autograd_dispatch_keyset_with_ADInplaceOrView;
  return keys;
}

}  // namespace

Undisturbed::Undisturbed() : direct_(direct_keys()) {}

TorchDevice::TorchDevice(c10::Device device) : id_(device), backend_(device.type()) {
  at::globalContext().lazyInitDevice(device.type());
  allocator_ = dynamic_cast<c10::DeviceAllocator*>(c10::GetAllocator(device.type()));
  TORCH_CHECK_VALUE(allocator_ != nullptr, "ebbtide: the allocator of ", device,
                    " gives no statistics, so no budget can be kept there. Upgrade the device's "
                    "torch extension, or pass device=\"cpu\".");
  out_ = id_of(backend_.getNewStream(device));
  in_ = id_of(backend_.getNewStream(device));
  check_ = id_of(backend_.getNewStream(device));
  deleter_ = give(TorchDevice::allocate(1)).get_deleter();
}

bool TorchDevice::is(c10::Device other) const {
  if (other.type() != id_.type()) return false;
  return (other.has_index() ? other : backend_.getDevice()) == id_;
}

bool TorchDevice::capturing() const { return compat::is_capturing(backend_.getStream(id_)); }

bool TorchDevice::allocated(const c10::DataPtr& pointer) const {
  return pointer.get_deleter() == deleter_ && pointer.get() == pointer.get_context();
}

std::unique_ptr<Buffer> TorchDevice::take(c10::DataPtr pointer) {
  return std::make_unique<TorchBuffer>(std::move(pointer));
}

c10::DataPtr TorchDevice::give(std::unique_ptr<Buffer> buffer) {
  return std::move(static_cast<TorchBuffer&>(*buffer).pointer);
}

// Some back ends have their own classes for both, so neither is made directly.
c10::Storage TorchDevice::borrow(std::byte* data, Bytes size, void* context) const {
  return c10::make_storage_impl(c10::StorageImpl::use_byte_size_t(), size,
                                c10::DataPtr(data, context, &end_borrowing, id_), allocator_,
                                /*resizable=*/false, id_);
}

c10::Storage TorchDevice::borrow_nothing() const {
  return borrow(reinterpret_cast<std::byte*>(kNowhere), kUnlimited);  // NOLINT(*-int-to-ptr)
}

at::Tensor TorchDevice::new_tensor(caffe2::TypeMeta dtype) const {
  return at::empty({0}, at::TensorOptions(id_).dtype(dtype));
}

at::Tensor TorchDevice::on_device(std::byte* data, Bytes size) const {
  return new_tensor(caffe2::TypeMeta::Make<std::uint8_t>())
      .set_(borrow(data, size), 0, {size}, {1});
}

StreamId TorchDevice::current_stream() const { return id_of(backend_.getStream(id_)); }

DeviceEventPtr TorchDevice::record_event(StreamId stream, Timed timed) {
  return std::make_shared<TorchEvent>(id_, stream, timed == Timed::kYes);
}

void TorchDevice::copy_to_host(const Copy& copy, StreamId stream) {
  const EngineWork own;
  const c10::StreamGuard there(stream_on(id_, stream));
  on_host(copy.to, copy.size).copy_(on_device(copy.from, copy.size), /*non_blocking=*/true);
}

void TorchDevice::copy_from_host(const Copy& copy, StreamId stream) {
  const EngineWork own;
  const c10::StreamGuard there(stream_on(id_, stream));
  on_device(copy.to, copy.size).copy_(on_host(copy.from, copy.size), /*non_blocking=*/true);
}

void TorchDevice::copy_within(std::span<const Copy> copies, StreamId stream) {
  const EngineWork own;
  const c10::StreamGuard there(stream_on(id_, stream));
  std::vector<at::Tensor> to;
  std::vector<at::Tensor> from;
  for (const Copy& copy : copies) {
    to.push_back(on_device(copy.to, copy.size));
    from.push_back(on_device(copy.from, copy.size));
  }
  // A plain copy is the faster for one large block.
  if (copies.size() == 1) return void(to.front().copy_(from.front(), /*non_blocking=*/true));
  at::_foreach_copy_(to, from, /*non_blocking=*/true);
}

void TorchDevice::sum_rows(std::byte* from, const Rows& rows, std::byte* sums, StreamId stream) {
  constexpr Bytes kWord = sizeof(std::int64_t);
  const EngineWork own;
  const c10::StreamGuard there(stream_on(id_, stream));
  const auto words = caffe2::TypeMeta::Make<std::int64_t>();
  const Bytes end = rows.offset + (rows.count - 1) * rows.stride + rows.length;
  const at::Tensor table =
      new_tensor(words).set_(borrow(from, end), rows.offset / kWord,
                             {rows.count, rows.length / kWord}, {rows.stride / kWord, 1});
  at::Tensor result =
      new_tensor(words).set_(borrow(sums, rows.count * kWord), 0, {rows.count}, {1});
  try {
    at::sum_out(result, table, 1);
  } catch (const c10::Error&) {
    rethrow_as_no_room(*this);
  }
}

std::unique_ptr<Buffer> TorchDevice::allocate(Bytes size) {
  const c10::DeviceGuard here(id_);
  try {
    return take(allocator_->allocate(size));
  } catch (const c10::Error&) {
    rethrow_as_no_room(*this);
  }
}

DeviceMemory TorchDevice::memory() const {
  const auto stats = allocator_->getDeviceStats(id_.index());
  const auto all = static_cast<std::size_t>(c10::CachingAllocator::StatType::AGGREGATE);
  const auto small = static_cast<std::size_t>(c10::CachingAllocator::StatType::SMALL_POOL);
  return {.allocated = stats.allocated_bytes[all].current,
          .reserved = stats.reserved_bytes[all].current,
          .small_reserved = stats.reserved_bytes[small].current,
          .peak_reserved = stats.reserved_bytes[all].peak,
          .ever_allocated = stats.allocated_bytes[all].allocated,
          .ever_released = stats.reserved_bytes[all].freed,
          .large_allocations = stats.allocation[all].allocated - stats.allocation[small].allocated,
          .retries = stats.num_alloc_retries,
          .failures = stats.num_ooms,
          .small_allocated = stats.allocated_bytes[small].current};
}

Bytes TorchDevice::vacant() const {
  try {
    return static_cast<Bytes>(allocator_->getMemoryInfo(id_.index()).first);
  } catch (const c10::Error&) {
    return kUnlimited;  // not every driver tells
  }
}

void TorchDevice::empty_cache() {
  const c10::DeviceGuard here(id_);
  allocator_->emptyCache();
}

std::shared_ptr<SlabSource> TorchDevice::pinned_memory() { return pinned_slabs(id_); }

}  // namespace ebbtide
