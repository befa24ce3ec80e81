#pragma once

#include "rows/row_kernel.h"

namespace ebbtide {

// A pointwise kernel on the CPU gives each thread an equal stretch of the elements, and runs vector
// code on all of that but a short tail. For functions such as silu, the scalar code that takes the
// tail rounds differently. A block has its tails in other places than the whole has, so this
// computes the elements in either again, each by the code that the whole would have used.
//
// The call must be flat. `result` is the flat result of `parts`.
void match_vector_tails(const RowCall& call, RowCall::Rows rows, const Tensors& parts,
                        const at::Tensor& result);

}  // namespace ebbtide
