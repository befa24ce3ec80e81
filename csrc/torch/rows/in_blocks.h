#pragma once

#include <ATen/core/Tensor.h>

#include <atomic>

#include "engine_registry.h"
#include "rows/row_traits.h"

namespace ebbtide {

// Only tests set it: then every operator that can runs in blocks of this size.
inline constinit std::atomic<Bytes> forced_block_size{0};

// Whether a tensor is large enough that an operator on it may run in blocks.
inline bool is_worth_slicing(const at::Tensor& tensor, Bytes smallest) {
  const c10::TensorImpl& impl = *tensor.unsafeGetTensorImpl();
  c10::StorageImpl* storage = impl.unsafe_storage().unsafeGetStorageImpl();
  if (storage == nullptr || impl.has_symbolic_sizes_strides() || impl.is_nested()) return false;
  // It may be expanded from a small one.
  return bytes_of(*storage).size >= smallest || impl.numel_default() >= smallest / 4;
}
inline Bytes smallest_sliced_on(const Engine& engine) {
  return forced_block_size.load(std::memory_order_relaxed) > 0 ? 0 : engine.smallest_sliced();
}

// Defers the operator, or runs it in blocks, if its engine wants that. Returns false if the caller
// must run it whole, and has then left the stack as it was.
bool try_in_blocks(const RowTraits& traits, c10::Stack& stack);

}  // namespace ebbtide
