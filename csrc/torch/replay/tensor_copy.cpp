#include "replay/tensor_copy.h"

#include <algorithm>

#include "engine/recompute/replay.h"

namespace ebbtide {

TensorLayout::TensorLayout(const at::Tensor& tensor)
    : sizes_(tensor.sizes().begin(), tensor.sizes().end()),
      strides_(tensor.strides().begin(), tensor.strides().end()),
      offset_(tensor.storage_offset()),
      dtype_(tensor.dtype()),
      on_cpu_(tensor.is_cpu()),
      wrapped_number_(tensor.unsafeGetTensorImpl()->is_wrapped_number()),
      requires_grad_(tensor.requires_grad()) {}

bool TensorLayout::describes(const at::Tensor& tensor) {
  const c10::BackendComponent backend = tensor.key_set().highestBackendKey();
  const c10::DispatchKeySet plain = c10::DispatchKeySet(c10::DispatchKey::Dense) |
                                    c10::DispatchKeySet(backend) |
                                    c10::getAutogradRelatedKeySetFromBackend(backend) |
                                    c10::getAutocastRelatedKeySetFromBackend(backend);
  return plain.isSupersetOf(tensor.key_set()) && tensor.has_storage() &&
         !tensor.unsafeGetTensorImpl()->has_symbolic_sizes_strides();
}

ByteRange TensorLayout::bytes() const {
  std::int64_t last = offset_;
  for (std::size_t dim = 0; dim < sizes_.size(); ++dim) last += (sizes_[dim] - 1) * strides_[dim];
  return {offset_ * item(), (last + 1) * item()};
}

Hash TensorLayout::kind() const {
  Hash kind = (on_cpu_ ? 1U : 0U) | (wrapped_number_ ? 2U : 0U);
  for (std::size_t dim = 0; dim < sizes_.size(); ++dim) {
    kind = mix(kind, sizes_[dim] == 1 ? 3 : std::min<std::int64_t>(strides_[dim], 2));
  }
  return kind;
}

void TensorLayout::narrow(int dim, std::int64_t start, std::int64_t length) {
  offset_ += start * strides_[dim];
  sizes_[dim] = length;
}

void TensorLayout::expand(c10::IntArrayRef sizes) {
  while (sizes_.size() < sizes.size()) unsqueeze(0);
  for (std::size_t dim = 0; dim < sizes.size(); ++dim) {
    if (std::exchange(sizes_[dim], sizes[dim]) != sizes[dim]) strides_[dim] = 0;
  }
}

void TensorLayout::unsqueeze(int dim) {
  const std::int64_t stride = dim < std::ssize(sizes_) ? sizes_[dim] * strides_[dim] : 1;
  sizes_.insert(sizes_.begin() + dim, 1);
  strides_.insert(strides_.begin() + dim, stride);
}

bool TensorLayout::can_merge(int dim) const {
  return sizes_[dim] == 1 || sizes_[dim + 1] == 1 ||
         strides_[dim] == sizes_[dim + 1] * strides_[dim + 1];
}

void TensorLayout::merge(int dim) {
  if (sizes_[dim + 1] > 1) strides_[dim] = strides_[dim + 1];
  sizes_[dim] *= sizes_[dim + 1];
  sizes_.erase(sizes_.begin() + dim + 1);
  strides_.erase(strides_.begin() + dim + 1);
}

at::Tensor TensorLayout::over(c10::Storage storage, const TorchDevice* device) const {
  if (!storage.device().is_cpu()) {
    const EngineWork own;
    return device->new_tensor(dtype_)
        .set_(std::move(storage), offset_, sizes_, strides_)
        .set_requires_grad(requires_grad_);
  }
  auto tensor = at::detail::make_tensor<c10::TensorImpl>(
      std::move(storage), c10::DispatchKeySet(c10::DispatchKey::CPU), dtype_);
  c10::TensorImpl& impl = *tensor.unsafeGetTensorImpl();
  impl.set_sizes_and_strides(c10::IntArrayRef(sizes_), c10::IntArrayRef(strides_), offset_);
  if (wrapped_number_) impl.set_wrapped_number(true);
  if (requires_grad_) impl.set_requires_grad(true);
  return tensor;
}

Snapshot::Snapshot(os::Span bytes)
    // NOLINTNEXTLINE(*-avoid-c-arrays)
    : buffer_(std::make_unique_for_overwrite<std::byte[]>(bytes.size + kKernelAlignment)) {
  const auto shift = static_cast<std::uint64_t>(os::address_of(bytes.data)) -
                     static_cast<std::uint64_t>(os::address_of(buffer_.get()));
  bytes_ = {buffer_.get() + shift % kKernelAlignment, bytes.size};
  std::copy_n(bytes.data, bytes.size, bytes_.data);
}

Device::Copy DeviceSnapshot::allocate(Device& device) {
  copy = std::make_unique<DeviceBlock>(device, device.allocate(original.size), original.size, true);
  return {.to = copy->data(), .from = original.data, .size = original.size};
}

}  // namespace ebbtide
