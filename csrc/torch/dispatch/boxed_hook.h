#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include <atomic>

#include "dispatch/operator_traits.h"

namespace ebbtide {

// The hook for an operator of any signature.
class BoxedHook final : public c10::OperatorKernel {
 public:
  BoxedHook(const OperatorTraits& traits, std::optional<c10::SafeKernelFunction> displaced)
      : traits_(&traits), displaced_(std::move(displaced)) {}

  // For an operator that was defined again, perhaps with another schema.
  void redefine(const OperatorTraits& traits) {
    traits_ = &traits;
    redefined_ = true;
  }

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys, c10::Stack* stack);

 private:
  void run(const c10::OperatorHandle& op, c10::DispatchKeySet keys, c10::Stack* stack) const;

  std::atomic<const OperatorTraits*> traits_;
  std::optional<c10::SafeKernelFunction> displaced_;  // goes with its definition
  std::atomic<bool> redefined_ = false;
};

}  // namespace ebbtide
