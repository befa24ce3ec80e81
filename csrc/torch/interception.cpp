#include "interception.h"

#include "engine.h"
#include "python_errors.h"

namespace ebbtide {

void Interception::use_large(const Operands& arguments) {
  try {
    runtime().use(current_call->prepared(), arguments);
  } catch (...) {
    current_call->remember_failure();
    throw;
  }
}

void Interception::finish_large(const Operands& results) {
  if (own_.operation.begun) {
    runtime().end(own_.operation, results);
  } else if (!results.empty()) {
    runtime().claim(results);
  }
  own_.rethrow_failure();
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
