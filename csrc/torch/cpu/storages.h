// torch's storages in RAM, as the engine sees them.
#pragma once

#include <c10/core/StorageImpl.h>
#include <c10/core/TensorImpl.h>

#include <optional>

#include "backends/cpu/cpu_context.h"

namespace ebbtide {

CpuFramework& cpu_framework();

// Only tests change it, before any session, so that the tiny samples of torch's operators move.
inline Bytes smallest_in_ram = Engine::kSmallest;

// The bytes of `storage` that the tensor covers, if it covers them without gaps.
os::Span dense_part(const c10::TensorImpl& tensor, os::Span storage);

// Notes that the program holds the storage's address, whether or not it is managed yet.
void mark_external_view(c10::StorageImpl* storage);
bool has_external_view(c10::StorageImpl* storage);

// A replay's view of bytes that the engine has already made resident.
c10::Storage borrow(os::Span bytes);
void end_borrowing(void* data);

// Keeps the StorageImpl object readable and its address unique, but not its bytes alive.
using WeakStorage = c10::weak_intrusive_ptr<c10::StorageImpl>;

inline WeakStorage weak_storage(c10::StorageImpl* storage) {
  return WeakStorage(c10::intrusive_ptr<c10::StorageImpl>::reclaim_copy(storage));
}

// Its Python object, once it has one, holds it too, but for nobody.
inline std::int64_t holders_of(const WeakStorage& storage) {
  const bool wrapped = storage._unsafe_get_target()->pyobj_slot()->load_pyobj() != nullptr;
  return static_cast<std::int64_t>(storage.use_count()) - (wrapped ? 1 : 0);
}

// From Python's `UntypedStorage._cdata`.
inline c10::StorageImpl* storage_at(std::uintptr_t address) {
  return reinterpret_cast<c10::StorageImpl*>(address);
}

// The checked accessors would count as taking the address.
inline c10::DataPtr& pointer_of(c10::StorageImpl* storage) {
  return storage->_mutable_data_ptr_no_checks();
}

inline os::Span bytes_of(c10::StorageImpl& storage) {
  return {static_cast<std::byte*>(storage._mutable_data_ptr_no_checks().get()),
          storage.sym_nbytes().maybe_as_int().value_or(0)};
}

// Null unless the tensor has a storage, on any device, that is large enough for an engine. Fake
// tensors and wrappers claim a device, but have no memory.
inline c10::StorageImpl* large_storage(const c10::TensorImpl& tensor) {
  c10::StorageImpl* storage = tensor.unsafe_storage().unsafeGetStorageImpl();
  if (storage == nullptr || storage->device().is_meta()) return nullptr;
  const os::Span bytes = bytes_of(*storage);
  return bytes.data != nullptr && bytes.size >= Engine::kSmallest ? storage : nullptr;
}

// The large ones in RAM.
std::vector<Operand> cpu_operands(std::span<c10::StorageImpl* const> storages);

// Empty for what the engine ignores: small and borrowed storages, other devices, and the
// placeholders of fake and wrapper tensors. It runs for every argument of every operator.
inline std::optional<Operand> as_operand(c10::StorageImpl* storage, bool writes) {
  if (storage == nullptr || storage->device_type() != c10::kCPU) return std::nullopt;
  const os::Span bytes = bytes_of(*storage);
  if (bytes.data == nullptr || bytes.size < smallest_in_ram ||
      storage->_mutable_data_ptr_no_checks().get_deleter() == &end_borrowing) {
    return std::nullopt;
  }
  return Operand{.bytes = bytes, .handle = storage, .writes = writes};
}

}  // namespace ebbtide
