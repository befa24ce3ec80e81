// Runs the stock kernels on one block of rows.
#pragma once

#include "rows/row_call.h"

namespace ebbtide {

using Tensors = c10::SmallVector<at::Tensor, 4>;

// `parts` has what RowCall::part_of says, for each argument. The results are flat, and each is all
// of its storage.
Tensors run_rows(const RowCall& call, RowCall::Rows rows, const Tensors& parts, c10::Device device);
// One ordinary call of the operator, which leaves `parts` unchanged.
Tensors run_stock_kernel(const RowCall& call, const Tensors& parts);

// nll_loss runs in blocks with no reduction. This gives its results from all those terms, by
// running its kernel on them as one column, so that they are summed in the same order.
Tensors finish_loss(const RowCall& call, const at::Tensor& terms, const at::Tensor& target);

}  // namespace ebbtide
