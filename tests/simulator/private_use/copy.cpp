// copy_, by CUDA's rules: one transfer if the layouts agree, and otherwise through temporaries.
#include <ATen/MemoryOverlap.h>
#include <ATen/ops/empty.h>

#include "simulator/kernels/aliases.h"
#include "simulator/kernels/footprint.h"
#include "simulator/private_use/backend.h"

namespace ebbtide::sim {
namespace {

bool have_same_layout(const at::Tensor& a, const at::Tensor& b) {
  if (a.dtype() != b.dtype() || a.sizes() != b.sizes()) return false;
  if (a.is_conj() != b.is_conj() || a.is_neg() != b.is_neg()) return false;
  return (a.is_contiguous() && b.is_contiguous()) ||
         (a.strides() == b.strides() && a.is_non_overlapping_and_dense());
}

// Pinned memory is not cached, and freeing it waits for the device, so no stream is recorded.
void transfer(const at::Tensor& target, const at::Tensor& source, bool non_blocking) {
  void* to = target.mutable_data_ptr();
  const void* from = source.const_data_ptr();
  Direction direction = Direction::kDeviceToDevice;
  if (source.is_cpu()) direction = Direction::kHostToDevice;
  if (target.is_cpu()) direction = Direction::kDeviceToHost;
  const bool blocks = !non_blocking && direction != Direction::kDeviceToDevice;
  machine()->copy(current_stream(), direction, to, from, target.nbytes(),
                  blocks ? Blocking::kYes : Blocking::kNo);
}

// Both are on the same side.
void convert(const at::Tensor& target, const at::Tensor& source) {
  if (target.is_cpu()) return void(target.copy_(source));
  target.storage().mutable_data();
  Aliases aliases(torch_device(), current_stream());
  const at::Tensor to = aliases.of(target);
  const at::Tensor from = aliases.of(source);
  Kernel kernel{.name = "aten::copy_", .reads = {span_of(source)}, .writes = {span_of(target)}};
  const OnHost host(current_stream());
  to.copy_(from);
  machine()->launch(current_stream(), std::move(kernel));
}

// The same values in a contiguous tensor of the target's type and sizes, on the source's side.
at::Tensor packed_like(const at::Tensor& target, const at::Tensor& source) {
  if (source.dtype() == target.dtype() && source.sizes() == target.sizes() &&
      source.is_contiguous() && !source.is_conj() && !source.is_neg()) {
    return source;
  }
  at::Tensor packed = at::empty(target.sizes(), source.options().dtype(target.dtype()));
  convert(packed, source);
  return packed;
}

}  // namespace

at::Tensor& copy_tensor(at::Tensor& target, const at::Tensor& source, bool non_blocking) {
  if (target.is_same(source) || target.numel() == 0) return target;
  if (source._is_zerotensor()) return target.zero_();
  at::assert_no_partial_overlap(target, source);
  if (have_same_layout(target, source)) {
    transfer(target, source, non_blocking);
  } else if (target.device() == source.device()) {
    convert(target, source);
  } else if (target.is_contiguous() && !target.is_conj() && !target.is_neg()) {
    transfer(target, packed_like(target, source), non_blocking);
  } else {
    const at::Tensor arrived = at::empty(target.sizes(), target.options());
    transfer(arrived, packed_like(target, source), non_blocking);
    convert(target, arrived);
  }
  return target;
}

}  // namespace ebbtide::sim
