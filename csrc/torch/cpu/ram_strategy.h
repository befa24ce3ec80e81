#pragma once

#include "cpu/allocator.h"
#include "cpu/storages.h"
#include "dispatch/interceptor.h"
#include "tensor_form.h"

namespace ebbtide {

// How operators in RAM are intercepted; dispatch/interceptor.h describes strategies. These are the
// steps that do not depend on whether the arguments are boxed.

inline void collect_in_ram(const at::Tensor& tensor, bool writes, Operands& operands) {
  c10::StorageImpl* storage = tensor.unsafeGetTensorImpl()->unsafe_storage().unsafeGetStorageImpl();
  if (const auto operand = as_operand(storage, writes)) {
    operands.emplace_back(*operand).touched =
        dense_part(*tensor.unsafeGetTensorImpl(), operand->bytes);
    note_tensor(operands.back(), *tensor.unsafeGetTensorImpl());
  }
}

void load_large_in_ram(Call& call, const Operands& arguments);

inline void load_in_ram(Call& call, const Operands& arguments) {
  if (!arguments.empty()) return load_large_in_ram(call, arguments);
  if (small_tensors_are_due()) admit_small_tensors(call);
}

// A large result was allocated by the engine, which has then begun the operation.
inline bool may_have_large_results(const OperatorTraits& traits, const Call& call) {
  return call.operation().begun || traits.attaches_storage;
}

// Intercepts an operator whose arguments are on a stack. `run` calls its kernel.
void intercept_in_ram(const OperatorTraits& traits, c10::Stack& stack, RunKernel run);

}  // namespace ebbtide
