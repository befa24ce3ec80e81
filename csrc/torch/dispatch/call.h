#pragma once

#include <c10/util/FunctionRef.h>

#include <exception>

#include "engine/operation.h"

namespace ebbtide {

// The outermost operator that a thread is in.
struct Call {
  explicit Call(Operation& running) : operation(running) {}

  // Ready to be passed to the runtime.
  Operation& prepared();
  // Some kernels catch a failed allocation, turn oneDNN off for good and carry on, which changes
  // the numbers. So a failure is remembered, and thrown again when the operator returns.
  void remember_failure() noexcept;
  void rethrow_failure() const;

  Operation& operation;
  std::exception_ptr failure;
  bool onednn_was_enabled = false;
};

// For work that needs the runtime outside any operator.
void run_as_operation(const OperatorInfo& info, c10::function_ref<void(Operation&)> work);

inline thread_local constinit Call* current_call = nullptr;

}  // namespace ebbtide
