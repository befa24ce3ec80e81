#include "rows/place.h"

#include <ATen/Parallel.h>
#include <c10/core/DeviceGuard.h>

#include <bit>

#include "cpu/allocator.h"
#include "device/kernel_errors.h"
#include "dispatch/regions.h"

namespace ebbtide {

std::optional<Place> Place::of(c10::Device device) {
  Accelerator* const accelerator = EngineRegistry::find(device);
  if (accelerator == nullptr && !device.is_cpu()) return std::nullopt;
  return Place(accelerator);
}

Context Place::context() const {
  return accelerator_ != nullptr ? device_context() : current_context();
}

std::optional<Operand> Place::operand(c10::StorageImpl* storage, Operation* maker) const {
  if (accelerator_ == nullptr) return as_operand(storage, maker != nullptr);
  return manage(storage, maker != nullptr, {.maker = maker, .on_this_stream = maker != nullptr});
}

c10::Storage Place::borrow(os::Span bytes) const {
  return accelerator_ != nullptr ? accelerator_->device.borrow(bytes.data, bytes.size)
                                 : ebbtide::borrow(bytes);
}

void Place::attach(c10::StorageImpl* storage, os::Span bytes) const {
  if (accelerator_ != nullptr) return ebbtide::attach(storage, DeviceBlock::named(bytes.data));
  storage->set_data_ptr_noswap(as_managed(bytes.data, bytes.size));
  storage->set_nbytes(bytes.size);
  cpu_engine().claim(cpu_operands({&storage, 1}));
}

// In RAM a block should stay in the caches from one operator to the next. On an accelerator it must
// fill the device, and take longer than its launch.
Bytes Place::block_size(Bytes room) const {
  const auto share =
      static_cast<Bytes>(std::bit_floor<std::uint64_t>(std::max<Bytes>(room / 40, 1)));
  return accelerator_ != nullptr ? std::clamp(share, 8 * kMiB, 256 * kMiB)
                                 : std::clamp(share, 256 * kKiB, 2 * kMiB * at::get_num_threads());
}

void Place::launch(Operation& operation, Hash family, std::int64_t size, Bytes scratch,
                   c10::function_ref<void()> kernels) const {
  if (accelerator_ == nullptr) {
    const Undisturbed direct;
    return kernels();
  }
  const auto kernel = [&] {
    const EngineWork own;
    const c10::DeviceGuard there(device());
    try {
      kernels();
    } catch (const std::exception&) {
      rethrow_as_no_room(accelerator_->device);
    }
  };
  accelerator_->backend.launch(operation, {.signature = mix(family, size),
                                           .family = family,
                                           .sizes = {size},
                                           .touched = scratch,
                                           .guess = scratch,
                                           .is_block = true,
                                           .kernel = kernel});
}

os::Span span_of(const at::Tensor& tensor) {
  const auto item = static_cast<Bytes>(tensor.itemsize());
  return bytes_of(*tensor.storage().unsafeGetStorageImpl())
      .part(tensor.storage_offset() * item, tensor.numel() * item);
}

}  // namespace ebbtide
