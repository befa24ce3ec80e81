#include "engine_registry.h"

#include <ATen/record_function.h>
#include <Python.h>
#include <c10/core/GradMode.h>
#include <pthread.h>

#include <tuple>

#include "cpu/allocator.h"
#include "cpu/storages.h"
#include "dispatch/operator_hook.h"
#include "os/heap_reserve.h"
#include "os/helper_thread.h"

namespace ebbtide {

CpuRuntime& runtime() {
  static auto* const instance = new CpuRuntime(torch_storages());
  return *instance;
}

void install_hooks() {
  static std::once_flag once;
  std::call_once(once, [] {
    runtime();
    heap_reserve::install();
    set_thread_locals_hook([] {
      std::ignore = at::hasCallbacks();           // libtorch_cpu's
      std::ignore = c10::GradMode::is_enabled();  // libc10's
    });
    install_operator_hook();
  });
}

void install() {
  static std::once_flag once;
  std::call_once(once, [] {
    runtime();
    install_allocator();
    install_hooks();
    Py_AtExit([] { runtime().before_exit(); });
    pthread_atfork([] { runtime().before_fork(); }, [] { runtime().after_fork(false); },
                   [] { runtime().after_fork(true); });
  });
}

}  // namespace ebbtide
