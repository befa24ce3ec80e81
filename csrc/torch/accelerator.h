#pragma once

#include "backends/device/device_backend.h"
#include "device/torch_device.h"

namespace ebbtide {

Framework& device_storages();

// The one accelerator that a process manages, joined to torch. It is never destroyed.
struct Accelerator {
  explicit Accelerator(c10::Device id) : device(id), runtime(device_storages(), device) {}

  // Makes it on first use. Throws if another one exists.
  static Accelerator& open(c10::Device id);
  // Null before that, and in a forked child, which cannot use the device.
  static Accelerator* get() { return instance_.load(std::memory_order_acquire); }
  static bool has_work() {
    const Accelerator* accelerator = get();
    return accelerator != nullptr && accelerator->runtime.has_work();
  }

  TorchDevice device;
  DeviceRuntime runtime;
  // A foreach operator over more than this is run in parts.
  std::atomic<Bytes> largest_list{kLargestList};
  static constexpr Bytes kLargestList = 256 * kMiB;
  std::atomic<bool> entered{false};  // by a session

 private:
  static inline std::atomic<Accelerator*> instance_{nullptr};
};

// The outermost operator that this thread runs on the accelerator.
inline thread_local constinit Operation* current_device_operation = nullptr;

}  // namespace ebbtide
