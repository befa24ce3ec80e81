#include "accelerator.h"

#include <pthread.h>

#include "engine_registry.h"

namespace ebbtide {

Accelerator& Accelerator::open(c10::Device id) {
  static std::mutex mutex;
  const std::lock_guard lock(mutex);
  if (get() == nullptr) {
    install_hooks();
    instance_ = new Accelerator(id);
    pthread_atfork(nullptr, nullptr, [] { instance_ = nullptr; });
  }
  TORCH_CHECK_VALUE(get()->device.id() == id, "ebbtide: this process already manages ",
                    get()->device.id(), ", and so cannot manage ", id,
                    ". Use one process for each device.");
  return *get();
}

}  // namespace ebbtide
