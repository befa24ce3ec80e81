// copy_, by CUDA's rules: one transfer if the layouts agree, and otherwise through temporaries.
#include <ATen/MemoryOverlap.h>
#include <ATen/ops/empty.h>

#include "simulator/torch/launch.h"

namespace ebbtide::sim {
namespace {

bool have_same_layout(const at::Tensor& a, const at::Tensor& b) {
  if (a.dtype() != b.dtype() || a.sizes() != b.sizes()) return false;
  if (a.is_conj() != b.is_conj() || a.is_neg() != b.is_neg()) return false;
  return (a.is_contiguous() && b.is_contiguous()) ||
         (a.strides() == b.strides() && a.is_non_overlapping_and_dense());
}

void transfer(const at::Tensor& target, const at::Tensor& source, bool non_blocking) {
  void* to = target.mutable_data_ptr();
  const void* from = source.const_data_ptr();
  const StreamId stream = current_stream();
  if (target.is_privateuseone() && source.is_privateuseone()) {
    return device().copy(stream, Direction::kDeviceToDevice, to, from, target.nbytes());
  }
  device().copy(stream, source.is_cpu() ? Direction::kHostToDevice : Direction::kDeviceToHost, to,
                from, target.nbytes(), non_blocking ? Blocking::kNo : Blocking::kYes);
  if (!non_blocking) return;
  const at::Tensor& host = source.is_cpu() ? source : target;
  if (!device().record_pinned(host.storage().data_ptr().get_context(), stream)) {
    device().record_pinned(host.const_data_ptr(), stream);
  }
}

void convert_on_device(const at::Tensor& target, const at::Tensor& source) {
  Launch launch("aten::copy_");
  const at::Tensor to = launch.alias(target, Launch::Use::kOverwrite);
  const at::Tensor from = launch.alias(source, Launch::Use::kRead);
  if (!launch.hollow()) launch.compute([&] { to.copy_(from); });
  launch.finish();
}

void convert_on_host(const at::Tensor& target, const at::Tensor& source) {
  const auto declare = [](const at::Tensor& tensor, Access access) {
    if (!tensor.is_non_overlapping_and_dense()) return;
    device().host_access({tensor.const_data_ptr(), tensor.nbytes()}, access);
  };
  declare(source, Access::kRead);
  declare(target, Access::kWrite);
  if (!device().config().hollow) target.copy_(source);
}

// The same values in a contiguous tensor of the target's type and sizes, on the source's side.
at::Tensor packed_like(const at::Tensor& target, const at::Tensor& source) {
  if (source.dtype() == target.dtype() && source.sizes() == target.sizes() &&
      source.is_contiguous() && !source.is_conj() && !source.is_neg()) {
    return source;
  }
  at::Tensor packed = at::empty(target.sizes(), source.options().dtype(target.dtype()));
  source.is_cpu() ? convert_on_host(packed, source) : convert_on_device(packed, source);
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
    convert_on_device(target, source);
  } else if (target.is_contiguous() && !target.is_conj() && !target.is_neg()) {
    transfer(target, packed_like(target, source), non_blocking);
  } else {
    const at::Tensor arrived = at::empty(target.sizes(), target.options());
    transfer(arrived, packed_like(target, source), non_blocking);
    target.is_cpu() ? convert_on_host(target, arrived) : convert_on_device(target, arrived);
  }
  return target;
}

}  // namespace ebbtide::sim
