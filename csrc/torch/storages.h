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

// A replay's view of bytes that the runtime has already made resident.
c10::Storage borrow(os::Span bytes);
void end_borrowing(void* data);

// The checked accessors would count as taking the address.
inline os::Span bytes_of(c10::StorageImpl& storage) {
  return {static_cast<std::byte*>(storage._mutable_data_ptr_no_checks().get()),
          storage.sym_nbytes().maybe_as_int().value_or(0)};
}

// Empty for what the runtime ignores: small and borrowed storages, other devices, and the
// placeholders of fake and wrapper tensors. It runs for every argument of every operator.
inline std::optional<Operand> as_operand(c10::StorageImpl* storage, bool writes) {
  if (storage == nullptr || storage->device_type() != c10::kCPU) return std::nullopt;
  const os::Span bytes = bytes_of(*storage);
  if (bytes.data == nullptr || bytes.size < Runtime::kSmallest ||
      storage->_mutable_data_ptr_no_checks().get_deleter() == &end_borrowing) {
    return std::nullopt;
  }
  return Operand{.bytes = bytes, .handle = storage, .writes = writes};
}

}  // namespace ebbtide
