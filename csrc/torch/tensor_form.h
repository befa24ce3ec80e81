#pragma once

#include <c10/core/TensorImpl.h>

#include <algorithm>
#include <numeric>

#include "engine/operation.h"

namespace ebbtide {

inline void note_tensor(Operand& operand, const c10::TensorImpl& tensor) {
  operand.tensor = &tensor;
  operand.requires_grad = tensor.requires_grad();
}

// See Framework::form_of. An argument is often a transposed view, as a linear layer's weight is, so
// its dimensions are put in the order of their strides.
inline TensorForm form_of_tensor(const Operand& operand, bool is_result) {
  const auto& tensor = *static_cast<const c10::TensorImpl*>(operand.tensor);
  if (!tensor.has_storage() || tensor.has_symbolic_sizes_strides() ||
      tensor.key_set().has(c10::DispatchKey::NestedTensor) ||
      tensor.numel() * static_cast<Bytes>(tensor.itemsize()) != operand.bytes.size ||
      tensor.dim() > TensorForm::kMostDimensions) {
    return {};
  }
  TensorForm form{.dtype = static_cast<std::int8_t>(tensor.dtype().toScalarType()),
                  .rank = static_cast<std::int8_t>(tensor.dim())};
  const auto sizes = std::span(form.sizes).first(form.rank);
  std::iota(sizes.begin(), sizes.end(), 0);
  if (!is_result) {
    std::ranges::sort(sizes, {}, [&](auto dim) { return std::pair(-tensor.strides()[dim], dim); });
  }
  for (std::int64_t& size : sizes) size = tensor.sizes()[size];
  return form;
}

}  // namespace ebbtide
