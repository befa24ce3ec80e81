#include "engine_registry.h"

#include <ATen/record_function.h>
#include <Python.h>
#include <c10/core/GradMode.h>
#include <pthread.h>

#include <tuple>

#include "cpu/allocator.h"
#include "dispatch/operator_hook.h"
#include "os/heap_reserve.h"
#include "os/helper_thread.h"

namespace ebbtide {

void EngineRegistry::install_hooks() {
  static std::once_flag once;
  std::call_once(once, [] {
    cpu();
    heap_reserve::install();
    set_thread_locals_hook([] {
      std::ignore = at::hasCallbacks();           // libtorch_cpu's
      std::ignore = c10::GradMode::is_enabled();  // libc10's
    });
    install_operator_hook();
    pthread_atfork(nullptr, nullptr, [] {
      for (auto& accelerator : accelerators_) accelerator = nullptr;
    });
  });
}

void EngineRegistry::install_for_cpu() {
  static std::once_flag once;
  std::call_once(once, [] {
    cpu();
    install_allocator();
    install_hooks();
    Py_AtExit([] { cpu().before_exit(); });
    pthread_atfork([] { cpu().before_fork(); }, [] { cpu().after_fork_in_parent(); },
                   [] { CpuBackend::replace_in_forked_child(&cpu()); });
  });
}

Accelerator& EngineRegistry::open(c10::Device device) {
  static std::mutex mutex;
  const std::lock_guard held(mutex);
  if (Accelerator* known = find(device)) return *known;
  const int index = device.index();  // NOLINT(bugprone-signed-char-misuse)
  TORCH_CHECK_VALUE(index >= 0 && index < kMostAccelerators && at_index(index) == nullptr,
                    "ebbtide: cannot manage ", device,
                    ". A process can manage one type of "
                    "accelerator, with indices below ",
                    kMostAccelerators, ".");
  install_hooks();
  accelerators_[index] = new Accelerator(device);
  end_ = std::max(end_.load(), index + 1);
  return *accelerators_[index];
}

Engine* EngineRegistry::engine_of(c10::Device device) {
  if (device.is_cpu()) return &cpu().engine();
  Accelerator* accelerator = find(device);
  return accelerator != nullptr ? &accelerator->engine() : nullptr;
}

DeviceBackend::StoreSource EngineRegistry::standby_store(Accelerator& accelerator,
                                                         const SessionOptions& options) {
  return [&accelerator, &options] {
    static std::mutex mutex;
    static auto* const shared = new std::weak_ptr<HostStore>;
    const std::lock_guard held(mutex);
    std::shared_ptr<HostStore> store = shared->lock();
    if (!store) *shared = store = HostTier::make_store(accelerator.device, options);
    return store;
  };
}

}  // namespace ebbtide
