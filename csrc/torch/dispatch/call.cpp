#include "dispatch/call.h"

#include <ATen/Context.h>

#include "dispatch/regions.h"
#include "engine_registry.h"

namespace ebbtide {

Operation& Call::prepared() {
  if (!operation.begun) operation.context = current_context();
  return operation;
}

void run_as_operation(const OperatorInfo& info, c10::function_ref<void(Operation&)> work) {
  Operation operation(info);
  Call call(operation);
  try {
    work(call.prepared());
  } catch (...) {
    call.remember_failure();
  }
  if (call.operation.begun) runtime().end(call.operation, {});
  call.rethrow_failure();
}

void Call::remember_failure() noexcept {
  if (failure) return;
  failure = std::current_exception();
  onednn_was_enabled = at::globalContext().userEnabledMkldnn();
}

void Call::rethrow_failure() const {
  if (!failure) return;
  at::globalContext().setUserEnabledMkldnn(onednn_was_enabled);
  std::rethrow_exception(failure);
}

}  // namespace ebbtide
