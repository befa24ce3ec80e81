#include "engine.h"

#include <pthread.h>

#include "allocator.h"
#include "memory/heap_reserve.h"
#include "operator_hook.h"
#include "storages.h"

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
    install_operator_hook();
  });
}

void install() {
  static std::once_flag once;
  std::call_once(once, [] {
    runtime();
    install_allocator();
    install_hooks();
    pthread_atfork([] { runtime().before_fork(); }, [] { runtime().after_fork(false); },
                   [] { runtime().after_fork(true); });
  });
}

}  // namespace ebbtide
