#include "dispatch/call.h"

#include <ATen/Context.h>

#include "engine_registry.h"

namespace ebbtide {

bool Call::any_on_accelerator() {
  const Call* call = innermost_;
  while (call != nullptr && &call->engine_ == &cpu_engine()) call = call->outer_;
  return call != nullptr;
}

void Call::remember_failure() noexcept {
  if (failure_) return;
  failure_ = std::current_exception();
  onednn_was_enabled_ = at::globalContext().userEnabledMkldnn();
}

void Call::rethrow_failure() const {
  if (!failure_) return;
  at::globalContext().setUserEnabledMkldnn(onednn_was_enabled_);
  std::rethrow_exception(failure_);
}

void run_as_operation(const OperatorInfo& info, c10::function_ref<void(Operation&)> work) {
  OpScope scope(cpu_engine(), info);
  scope.operation().context = current_context();
  work(scope.operation());
  scope.end();
}

}  // namespace ebbtide
