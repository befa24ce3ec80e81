#include "simulator/torch/launch.h"

#include <ATen/EmptyTensor.h>
#include <ATen/PythonTorchFunctionTLS.h>
#include <c10/core/CPUAllocator.h>
#include <c10/util/ScopeExit.h>

#include <cstring>

namespace ebbtide::sim {
namespace {

// From the first element to the last, gaps included.
Span span_of(const at::Tensor& tensor) {
  if (tensor.numel() == 0) return {};
  const uintptr_t first = reinterpret_cast<uintptr_t>(tensor.storage().data()) +
                          tensor.storage_offset() * tensor.itemsize();
  return {reinterpret_cast<const void*>(first),
          at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.itemsize())};
}

void copy_geometry(const at::Tensor& to, const at::Tensor& from) {
  to.unsafeGetTensorImpl()->set_sizes_and_strides(from.sizes(), from.strides(),
                                                  from.storage_offset());
}

at::Tensor view_like(const at::Tensor& model, c10::Storage storage, c10::DispatchKey key) {
  at::Tensor view = at::detail::make_tensor<c10::TensorImpl>(
      std::move(storage), c10::DispatchKeySet(key), model.dtype());
  copy_geometry(view, model);
  if (model.is_conj()) view._set_conj(true);
  if (model.is_neg()) view._set_neg(true);
  return view;
}

c10::Storage new_storage(size_t size, c10::Allocator* allocator) {
  return {c10::Storage::use_byte_size_t(), static_cast<int64_t>(size), allocator, true};
}

}  // namespace

at::Tensor Launch::alias(const at::Tensor& tensor, Use use) {
  if (use != Use::kRead) tensor.storage().mutable_data();
  const Span span = span_of(tensor);
  const bool stray = span.size != 0 && !device().is_allocated(span);
  if (!stray) declare(tensor, span, use);
  if (const auto known = other_tensor_.find(tensor.unsafeGetTensorImpl());
      known != other_tensor_.end()) {
    return known->second;
  }
  at::Tensor alias =
      view_like(tensor, stray ? report_stray(tensor, span, use) : alias_storage(tensor.storage()),
                hollow() ? c10::DispatchKey::Meta : c10::DispatchKey::CPU);
  other_tensor_.emplace(tensor.unsafeGetTensorImpl(), alias);
  other_tensor_.emplace(alias.unsafeGetTensorImpl(), tensor);
  if (use != Use::kRead) outputs_.push_back({tensor, alias, alias.storage().data()});
  return alias;
}

// Reported at once, since one of the kernel's own results may be about to get the address.
c10::Storage Launch::report_stray(const at::Tensor& tensor, Span span, Use use) {
  Kernel stray{.name = kernel_.name};
  (use == Use::kRead ? stray.reads : stray.writes).push_back(span);
  device().launch(stream_, std::move(stray));
  const size_t size = tensor.storage_offset() * tensor.itemsize() + span.size;
  if (hollow()) return new_storage(size, c10::GetAllocator(c10::kMeta));
  c10::Storage poison = new_storage(size, c10::GetDefaultCPUAllocator());
  std::memset(poison.mutable_data(), kPoison, size);
  return poison;
}

c10::Storage Launch::alias_storage(const c10::Storage& storage) {
  const auto known = other_storage_.find(storage.unsafeGetStorageImpl());
  if (known != other_storage_.end()) return known->second;
  c10::Storage alias =
      hollow() ? new_storage(storage.nbytes(), c10::GetAllocator(c10::kMeta))
               : c10::Storage(c10::Storage::use_byte_size_t(), storage.nbytes(),
                              c10::DataPtr(const_cast<void*>(storage.data()), c10::kCPU),
                              c10::GetDefaultCPUAllocator(), true);
  other_storage_.emplace(storage.unsafeGetStorageImpl(), alias);
  other_storage_.emplace(alias.unsafeGetStorageImpl(), storage);
  return alias;
}

void Launch::declare(const at::Tensor& tensor, Span span, Use use) {
  const auto bytes = static_cast<double>(std::min(span.size, tensor.nbytes()));
  if (use != Use::kOverwrite) bytes_read_ += bytes;
  if (use != Use::kRead) bytes_written_ += bytes;
  (use == Use::kRead ? kernel_.reads : kernel_.writes).push_back(span);
}

void Launch::compute(c10::function_ref<void()> work) {
  device().catch_up(stream_);
  // With the backend's own key included, factories need no BackendSelect.
  const c10::impl::ForceDispatchKeyGuard keys(
      c10::DispatchKeySet(hollow() ? c10::DispatchKey::Meta : c10::DispatchKey::CPU),
      c10::autograd_dispatch_keyset_with_ADInplaceOrView | c10::autocast_dispatch_keyset);
  using Functions = at::impl::PythonTorchFunctionTLS;
  const auto restore = c10::make_scope_exit(
      [state = Functions::get_disabled_state()] { Functions::set_disabled_state(state); });
  Functions::set_disabled_state(at::impl::TorchFunctionDisabledState::ALL_DISABLED);
  work();
}

void Launch::resize_outputs() {
  for (const auto& [tensor, alias, alias_data] : outputs_) {
    const c10::Storage& computed = alias.storage();
    const bool moved = computed.data() != alias_data;
    if (!moved && alias.sizes() == tensor.sizes() && alias.strides() == tensor.strides()) continue;
    if (computed.nbytes() > tensor.storage().nbytes()) {
      const Span stale = span_of(tensor);
      resize_storage(tensor.storage(), computed.nbytes());
      device().catch_up(stream_);
      std::erase_if(kernel_.writes, [&](Span span) { return span.data == stale.data; });
    }
    if (moved && !hollow()) {
      std::memcpy(tensor.storage().mutable_data(), computed.data(), computed.nbytes());
    }
    copy_geometry(tensor, alias);
    declare(tensor, span_of(tensor), Use::kOverwrite);
  }
}

at::Tensor Launch::adopt(const at::Tensor& result) {
  const auto known = other_tensor_.find(result.unsafeGetTensorImpl());
  if (known != other_tensor_.end()) return known->second;
  TORCH_CHECK_NOT_IMPLEMENTED(result.layout() == at::kStrided && !result.is_quantized(),
                              "sim has dense tensors only, and ", kernel_.name,
                              " makes another kind");
  const c10::Storage& computed = result.storage();
  c10::Storage& storage = other_storage_[computed.unsafeGetStorageImpl()];
  const bool fresh = !storage;
  if (fresh) {
    storage = new_storage(computed.nbytes(), device_allocator());
    if (!hollow() && computed.nbytes() != 0) {
      // Another thread may have just freed these bytes, and their poison be queued.
      device().catch_up(stream_);
      std::memcpy(storage.mutable_data(), computed.data(), computed.nbytes());
    }
  }
  at::Tensor tensor = view_like(result, storage, kDispatchKey);
  adopted_.push_back(result);
  adopted_.push_back(tensor);
  if (fresh) declare(tensor, {storage.data(), storage.nbytes()}, Use::kOverwrite);
  return tensor;
}

bool Launch::try_workspace(size_t size) {
  try {
    workspace_ = device_allocator()->allocate(size);
  } catch (const c10::OutOfMemoryError&) {
    return false;
  }
  kernel_.writes.push_back({workspace_.get(), size});
  return true;
}

void Launch::finish(double flops, bool gathers) {
  const double read = gathers ? std::min(bytes_read_, bytes_written_) : bytes_read_;
  kernel_.seconds = config_.speeds.kernel_seconds(flops, read + bytes_written_);
  device().launch(stream_, std::move(kernel_));
}

}  // namespace ebbtide::sim
