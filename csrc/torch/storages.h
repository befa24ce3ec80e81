// torch's storages as the runtime sees them.
#pragma once

#include <c10/core/StorageImpl.h>
#include <c10/core/TensorImpl.h>

#include <optional>

#include "runtime/runtime.h"

namespace ebbtide {

Framework& torch_storages();

// The bytes of `storage` that the tensor covers, if it covers them without gaps.
os::Span dense_part(const c10::TensorImpl& tensor, os::Span storage);

// Empty for what the runtime ignores: small storages, other devices, and the placeholders of fake
// and wrapper tensors. It runs for every argument of every operator.
inline std::optional<Operand> as_operand(c10::StorageImpl* storage, bool writes) {
  if (storage == nullptr || storage->device_type() != c10::kCPU) return std::nullopt;
  // The checked accessors would count as taking the address.
  void* data = storage->_mutable_data_ptr_no_checks().get();
  if (data == nullptr) return std::nullopt;
  const Bytes size = storage->sym_nbytes().maybe_as_int().value_or(0);
  if (size < Runtime::kSmallest) return std::nullopt;
  return Operand{
      .bytes = {static_cast<std::byte*>(data), size}, .handle = storage, .writes = writes};
}

}  // namespace ebbtide
