#pragma once

#include <c10/core/TensorImpl.h>
#include <c10/util/SmallVector.h>

#include "cpu/allocator.h"
#include "cpu/storages.h"
#include "dispatch/call.h"
#include "dispatch/operator_traits.h"
#include "engine_registry.h"
#include "replay/capture.h"

namespace ebbtide {

inline constexpr c10::DispatchKey kHookKey = c10::DispatchKey::BackendSelect;
inline constexpr c10::DispatchKeySet kKeysBelowHook(c10::DispatchKeySet::FULL_AFTER, kHookKey);

using Operands = c10::SmallVector<Operand, 8>;

inline void collect(const at::Tensor& tensor, bool writes, Operands& operands) {
  c10::StorageImpl* storage = tensor.unsafeGetTensorImpl()->unsafe_storage().unsafeGetStorageImpl();
  if (const auto operand = as_operand(storage, writes)) {
    operands.emplace_back(*operand).touched =
        dense_part(*tensor.unsafeGetTensorImpl(), operand->bytes);
  }
}

// What a hook does around its operator: `use`, run it, then `finish`; or `fail` if any of that
// throws. An operator that another one called only adds to its caller's storages. With no large
// storage in sight, none of this reaches the runtime.
class Interception {
 public:
  explicit Interception(const OperatorTraits& traits)
      : traits_(traits),
        operation_(traits.info),
        own_(operation_),
        outermost_(current_call == nullptr) {
    if (outermost_) current_call = &own_;
  }
  Interception(const Interception&) = delete;
  Interception& operator=(const Interception&) = delete;

  static void use(const Operands& arguments) {
    if (!arguments.empty()) return use_large(arguments);
    if (small_tensors_are_due()) admit_small_tensors();
  }

  bool outermost() const { return outermost_; }
  bool wants_results() const {
    return outermost_ && (operation_.begun || traits_.attaches_storage);
  }
  bool may_record() const {
    return outermost_ && traits_.repeatable && runtime().recomputes() && in_forward_pass();
  }

  void finish(const Operands& results, Recording* recording = nullptr) {
    if (!outermost_) return;
    current_call = nullptr;
    if (wants_results()) finish_large(results, recording);
  }

  // Instead, if `may_record`.
  void finish_recorded(const Operands& results, c10::Stack arguments,
                       const RngUse* rng_use = nullptr);

  // Call in a catch block.
  [[noreturn]] void fail();

 private:
  static void use_large(const Operands& arguments);
  void finish_large(const Operands& results, Recording* recording);

  const OperatorTraits& traits_;
  Operation operation_;
  Call own_;
  const bool outermost_;
};

}  // namespace ebbtide
