// Every test of torch's version.
#pragma once

#include <c10/core/StorageImpl.h>
#include <c10/core/Stream.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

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

// BACKEND_DEFAULT, until it was deprecated for TIMING.
inline constexpr auto kTimedEvent = static_cast<c10::EventFlag>(1);

template <typename Stream = c10::Stream>
inline constexpr bool kSeesCapture = requires(const Stream& stream) {
  stream.is_capturing();
};

template <typename Stream>
bool is_capturing(const Stream& stream) {
  if constexpr (kSeesCapture<Stream>) return stream.is_capturing();
  return false;
}

// Null on an older torch, where such a kernel can only be called with boxed arguments.
template <typename SafeKernel>
const c10::KernelFunction* kernel_of(const SafeKernel& kernel) {
  if constexpr (requires { kernel.kernelFunction(); }) return &kernel.kernelFunction();
  return nullptr;
}

}  // namespace ebbtide::compat
