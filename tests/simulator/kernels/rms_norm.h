// CUDA has one kernel each way for RMS normalisation, which saves no float copy. The CPU has none.
#pragma once

#include <ATen/core/boxing/BoxedKernel.h>
#include <ATen/core/ivalue.h>

namespace ebbtide::sim {

// Each replaces its operator's arguments by the results.
void rms_norm(c10::Stack& stack);
void rms_norm_backward(c10::Stack& stack);

}  // namespace ebbtide::sim
