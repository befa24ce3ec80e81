#pragma once

#include <array>

#include "backends/cpu/cpu_backend.h"
#include "cpu/storages.h"
#include "device/allocator_cap.h"
#include "device/device_storages.h"
#include "device/torch_device.h"

namespace ebbtide {

// One accelerator, joined to torch.
struct Accelerator {
  // A foreach operator over more than this is run in parts.
  static constexpr Bytes kLargestList = 256 * kMiB;

  explicit Accelerator(c10::Device id)
      : device(id), framework(id, cap), backend(framework, device) {}

  Engine& engine() { return backend.engine(); }

  TorchDevice device;
  AllocatorCap cap;
  TorchDeviceFramework framework;
  DeviceBackend backend;
  std::atomic<Bytes> largest_list{kLargestList};
};

// The process's engines: one for RAM, and one for each accelerator that has been opened. None is
// ever destroyed, because tensors die at any time up to the end of the process.
//
// A forked child gets a new engine for RAM, and none for the accelerators, which it cannot use.
class EngineRegistry {
 public:
  static constexpr int kMostAccelerators = 64;

  // Installs the operator hook, once and for good. That is all that an accelerator needs.
  static void install_hooks();
  // Also the allocator and the fork handlers.
  static void install_for_cpu();

  static CpuBackend& cpu() {
    static auto* const instance = new CpuBackend(cpu_framework());
    return *instance;
  }

  // Makes it on first use.
  static Accelerator& open(c10::Device device);
  // Null unless it is open.
  static Accelerator* find(c10::Device device) {
    Accelerator* found = device.is_cpu() ? nullptr : at_index(device.index());
    return found != nullptr && found->device.id() == device ? found : nullptr;
  }
  static Accelerator* at_index(int index) {
    return index >= 0 && index < end_ ? accelerators_[index].load() : nullptr;
  }

  // In the order of their indices.
  template <typename Function>
  static void for_each_accelerator(Function function) {
    for (int index = 0; index < end_; ++index) {
      if (Accelerator* accelerator = accelerators_[index]) function(*accelerator);
    }
  }
  static bool accelerators_have_work() {
    bool any = false;
    for_each_accelerator([&](Accelerator& each) { any = any || each.engine().has_work(); });
    return any;
  }

  static Engine* engine_of(c10::Device device);
  template <typename Function>
  static void for_each_engine(Function function) {
    for_each_accelerator([&](Accelerator& each) { function(each.engine()); });
    function(cpu().engine());
  }

  // Accelerators on standby share one host store, as those of a session do.
  static DeviceBackend::StoreSource standby_store(Accelerator& accelerator,
                                                  const SessionOptions& options);

 private:
  static inline std::array<std::atomic<Accelerator*>, kMostAccelerators> accelerators_{};
  static inline std::atomic<int> end_{0};  // past the highest index in use
};

inline Engine& cpu_engine() { return EngineRegistry::cpu().engine(); }

}  // namespace ebbtide
