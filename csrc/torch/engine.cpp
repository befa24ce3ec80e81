#include "engine.h"

#include <pthread.h>

#include "allocator.h"
#include "operator_hook.h"
#include "storages.h"

namespace ebbtide {

Runtime& runtime() {
  static auto* const instance = new Runtime(torch_storages());
  return *instance;
}

void install() {
  static std::once_flag once;
  std::call_once(once, [] {
    runtime();
    install_allocator();
    install_operator_hook();
    pthread_atfork([] { runtime().before_fork(); }, [] { runtime().after_fork(false); },
                   [] { runtime().after_fork(true); });
  });
}

}  // namespace ebbtide
