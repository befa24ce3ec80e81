// The simulated accelerator as torch's PrivateUse1 backend, named "sim".
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/CachingDeviceAllocator.h>

#include "simulator/core/plain_allocator.h"

namespace ebbtide::sim {

inline constexpr c10::DeviceType kDeviceType = c10::DeviceType::PrivateUse1;
inline constexpr c10::DispatchKey kDispatchKey = c10::DispatchKey::PrivateUse1;
inline c10::Device torch_device() { return {kDeviceType, 0}; }

// Never destroyed: tensors may die after static destructors have run.
inline PlainAllocator& plain_allocator() {
  static auto* const instance = new PlainAllocator(machine());
  return *instance;
}

// This thread's.
StreamId current_stream();
StreamId stream_id(const c10::Stream& stream);

c10::DeviceAllocator* device_allocator();
c10::Allocator* pinned_allocator();

// Keeps the bytes that fit.
void resize_storage(const c10::Storage& storage, size_t size);
at::Tensor& copy_tensor(at::Tensor& target, const at::Tensor& source, bool non_blocking);

void register_guard();
void register_host_allocator();
void register_hooks();
void register_tensor_operators();
void register_kernels();

}  // namespace ebbtide::sim
