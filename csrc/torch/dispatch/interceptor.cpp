#include "dispatch/interceptor.h"

#include <c10/util/ScopeExit.h>

#include "python/origins.h"
#include "python/python_errors.h"
#include "replay/operator_replay.h"

namespace ebbtide {

void finish_operator(OpScope& scope, const Call& call, const Operands& results,
                     std::optional<Recording>& recording, const std::exception_ptr& failure) try {
  if (scope.operation().begun) {
    // An operator that is refused has an origin too.
    const auto afterwards =
        c10::make_scope_exit([&] { note_origin(scope.engine(), scope.operation()); });
    scope.end(results, recording ? &*recording : nullptr);
    free_foreign_inputs();
  } else if (!results.empty()) {
    scope.engine().claim(results);
  }
  call.rethrow_failure();
  if (failure) std::rethrow_exception(failure);
} catch (...) {
  rethrow_for_python();
}

}  // namespace ebbtide
