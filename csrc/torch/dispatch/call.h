#pragma once

#include <c10/util/FunctionRef.h>

#include "dispatch/regions.h"
#include "engine/op_scope.h"

namespace ebbtide {

// Makes an operation the one that this thread is in on that engine, so that the operators,
// allocations and frees within it count as its own.
class Call {
 public:
  Call(Engine& engine, Operation& operation)
      : engine_(engine), operation_(operation), outer_(std::exchange(innermost_, this)) {}
  Call(const Call&) = delete;
  Call& operator=(const Call&) = delete;
  ~Call() { leave(); }

  // Null if the thread is in none there.
  static Call* current(const Engine& engine) {
    Call* call = innermost_;
    while (call != nullptr && &call->engine_ != &engine) call = call->outer_;
    return call;
  }
  static Operation* current_operation(const Engine& engine) {
    Call* call = current(engine);
    return call != nullptr ? &call->operation_ : nullptr;
  }
  static bool any() { return innermost_ != nullptr; }
  static bool any_on_accelerator();

  Operation& operation() const { return operation_; }
  // Before the scope's end, so that what happens then is no longer part of the operation.
  void leave() {
    if (innermost_ == this) innermost_ = outer_;
  }

  // For RAM's engine: calls `work` with the operation, once that knows where it comes from.
  //
  // Some kernels catch a failed allocation, turn oneDNN off for good and carry on, which changes
  // the numbers. So a failure is remembered, and thrown again when the operator returns.
  template <typename Work>
  auto in_ram(Work work) {
    try {
      if (!operation_.begun) operation_.context = current_context();
      return work(operation_);
    } catch (...) {
      remember_failure();
      throw;
    }
  }
  void remember_failure() noexcept;
  bool has_failed() const { return static_cast<bool>(failure_); }
  void rethrow_failure() const;

 private:
  static inline thread_local constinit Call* innermost_ = nullptr;

  Engine& engine_;
  Operation& operation_;
  Call* const outer_;
  std::exception_ptr failure_;
  bool onednn_was_enabled_ = false;
};

// For work that needs RAM's engine outside any operator.
void run_as_operation(const OperatorInfo& info, c10::function_ref<void(Operation&)> work);

}  // namespace ebbtide
