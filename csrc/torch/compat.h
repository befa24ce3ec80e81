// Every test of torch's version.
#pragma once

#include <c10/core/StorageImpl.h>

namespace c10 {
class KernelFunction;
}

namespace ebbtide::compat {

// From torch 2.13 a storage can call a function, once, before it gives out a mutable pointer.
template <typename Storage = c10::StorageImpl>
inline constexpr bool kHasMaterializer = requires(Storage& storage) {
  storage.has_materializer();
};

// The slot is shared with copy-on-write, so this takes it only if it is free.
template <typename Storage>
bool try_set_materializer(Storage& storage, void (*function)(c10::StorageImpl*)) {
  if constexpr (kHasMaterializer<Storage>) {
    if (storage.has_materializer()) return false;
    storage.set_materializer(function);
    return true;
  }
  return false;
}

template <typename Storage>
void clear_materializer(Storage& storage) {
  if constexpr (kHasMaterializer<Storage>) storage.clear_materializer();
}

// Null on an older torch, where such a kernel can only be called with boxed arguments.
template <typename SafeKernel>
const c10::KernelFunction* kernel_of(const SafeKernel& kernel) {
  if constexpr (requires { kernel.kernelFunction(); }) return &kernel.kernelFunction();
  return nullptr;
}

}  // namespace ebbtide::compat
