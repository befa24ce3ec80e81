#pragma once

#include "rows/row_call.h"

namespace ebbtide {

struct DescribedCall {
  RowCall call;
  std::vector<at::Tensor> tensors;  // one for each of its arguments
  c10::Device device = c10::kCPU;
  Bytes scratch = 0;  // that its kernel would take if it ran whole
};

// Empty if the call cannot run in blocks with the bits and the layout of the whole, or would fail.
std::optional<DescribedCall> describe_rows(const RowTraits& traits,
                                           c10::ArrayRef<c10::IValue> arguments);

}  // namespace ebbtide
