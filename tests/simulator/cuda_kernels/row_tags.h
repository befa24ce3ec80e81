// Tags for the operators that treat each row alone, so that running one in blocks of rows changes
// nothing, as on a GPU. Their tags are uniform, and so do not show a misplaced range.
#pragma once

#include "simulator/cuda_kernels/call.h"

namespace ebbtide::sim {

bool is_row_wise(const Call& call);
// Stands for what the tensor holds, whichever of its rows it has.
Tag hash_rows(const at::Tensor& tensor);
// nll_loss, as if each row's term were that number. False if its targets have no values.
bool compute_loss(const Call& call, Results results, double term);

}  // namespace ebbtide::sim
