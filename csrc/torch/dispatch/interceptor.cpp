#include "dispatch/interceptor.h"

#include <c10/util/ScopeExit.h>

#include "python/origins.h"
#include "python/python_errors.h"
#include "replay/operator_replay.h"

namespace ebbtide {

void Interception::use_large(const Operands& arguments) {
  try {
    runtime().use(current_call->prepared(), arguments);
  } catch (...) {
    current_call->remember_failure();
    throw;
  }
}

void Interception::finish_large(const Operands& results, Recording* recording) {
  if (operation_.begun) {
    // An operator that is refused has an origin too.
    const auto afterwards = c10::make_scope_exit([&] { note_origin(runtime(), operation_); });
    runtime().end(operation_, results, recording);
    free_foreign_inputs();
  } else if (!results.empty()) {
    runtime().claim(results);
  }
  own_.rethrow_failure();
}

void Interception::finish_recorded(const Operands& results, c10::Stack arguments,
                                   const RngUse* rng_use) {
  std::optional<Recording> recording = capture(traits_, std::move(arguments), results, rng_use);
  finish(results, recording ? &*recording : nullptr);
}

void Interception::fail() {
  if (!outermost_) throw;
  try {
    if (current_call == &own_) finish({});  // unless it is `finish` that threw
    throw;
  } catch (...) {
    rethrow_for_python();
  }
}

}  // namespace ebbtide
