#include "simulator/kernels/aliases.h"

#include <ATen/PythonTorchFunctionTLS.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/DeviceGuard.h>

#include <cstring>

#include "simulator/kernels/footprint.h"

namespace ebbtide::sim {
namespace {

using TorchFunctions = at::impl::PythonTorchFunctionTLS;

void copy_geometry(const at::Tensor& to, const at::Tensor& from) {
  to.unsafeGetTensorImpl()->set_sizes_and_strides(from.sizes(), from.strides(),
                                                  from.storage_offset());
}

at::Tensor view_like(const at::Tensor& model, c10::Storage storage) {
  const c10::DispatchKey key = c10::TensorOptions(storage.device()).computeDispatchKey();
  at::Tensor view = at::detail::make_tensor<c10::TensorImpl>(
      std::move(storage), c10::DispatchKeySet(key), model.dtype());
  copy_geometry(view, model);
  if (model.is_conj()) view._set_conj(true);
  if (model.is_neg()) view._set_neg(true);
  return view;
}

}  // namespace

// With the backend's own key included, factories need no BackendSelect.
OnHost::OnHost(StreamId stream)
    : keys_(c10::DispatchKeySet(c10::DispatchKey::CPU),
            c10::autograd_dispatch_keyset_with_ADInplaceOrView | c10::autocast_dispatch_keyset),
      function_state_(TorchFunctions::get_disabled_state()) {
  TorchFunctions::set_disabled_state(at::impl::TorchFunctionDisabledState::ALL_DISABLED);
  machine()->timeline().catch_up(stream);
}

OnHost::~OnHost() {
  TorchFunctions::set_disabled_state(
      static_cast<at::impl::TorchFunctionDisabledState>(function_state_));
}

at::Tensor Aliases::of(const at::Tensor& tensor) {
  if (!is_on_device(tensor)) return tensor;
  const auto known = other_tensor_.find(tensor.unsafeGetTensorImpl());
  if (known != other_tensor_.end()) return known->second;
  const c10::Storage& storage = tensor.storage();
  c10::Storage shared = other_storage_[storage.unsafeGetStorageImpl()];
  if (!shared) {
    shared = c10::Storage(c10::Storage::use_byte_size_t(), storage.nbytes(),
                          c10::DataPtr(const_cast<void*>(storage.data()), c10::kCPU),
                          c10::GetDefaultCPUAllocator(), true);
    other_storage_[storage.unsafeGetStorageImpl()] = shared;
    other_storage_[shared.unsafeGetStorageImpl()] = storage;
  }
  at::Tensor alias = view_like(tensor, shared);
  other_tensor_.emplace(tensor.unsafeGetTensorImpl(), alias);
  other_tensor_.emplace(alias.unsafeGetTensorImpl(), tensor);
  pairs_.push_back({tensor, alias});
  return alias;
}

c10::Stack Aliases::of(Values values) {
  c10::Stack aliases(values.begin(), values.end());
  for (c10::IValue& value : aliases) {
    map_tensors(value, [&](const at::Tensor& tensor) { return of(tensor); });
    if (value.isDevice()) value = c10::Device(c10::kCPU);
  }
  return aliases;
}

void Aliases::apply_resizes() {
  for (const auto& [tensor, alias] : pairs_) {
    const c10::Storage& computed = alias.storage();
    if (computed.nbytes() > tensor.storage().nbytes()) {
      tensor.storage().set_data_ptr_noswap(copy_to_device(computed));
      tensor.storage().set_nbytes(computed.nbytes());
    }
    if (alias.sizes() != tensor.sizes()) copy_geometry(tensor, alias);
  }
}

at::Tensor Aliases::adopt(const at::Tensor& result) {
  const auto known = other_tensor_.find(result.unsafeGetTensorImpl());
  if (known != other_tensor_.end()) return known->second;
  TORCH_CHECK_NOT_IMPLEMENTED(result.layout() == at::kStrided && !result.is_quantized(),
                              "the simulator computes dense tensors only");
  const c10::Storage& computed = result.storage();
  c10::Storage storage = other_storage_[computed.unsafeGetStorageImpl()];
  if (!storage) {
    storage = c10::Storage(c10::Storage::use_byte_size_t(), computed.nbytes(),
                           copy_to_device(computed), c10::GetAllocator(device_.type()), true);
    other_storage_[computed.unsafeGetStorageImpl()] = storage;
    other_storage_[storage.unsafeGetStorageImpl()] = computed;
  }
  return view_like(result, storage);
}

c10::DataPtr Aliases::copy_to_device(const c10::Storage& computed) const {
  const c10::DeviceGuard there(device_);
  c10::DataPtr block = c10::GetAllocator(device_.type())->allocate(computed.nbytes());
  if (computed.nbytes() == 0) return block;
  // These bytes may have just been freed, and their poison be queued.
  machine()->timeline().catch_up(stream_);
  machine()->tags().erase({block.get(), computed.nbytes()});
  std::memcpy(block.get(), computed.data(), computed.nbytes());
  return block;
}

}  // namespace ebbtide::sim
