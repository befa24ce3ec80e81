#pragma once

#include "simulator/cuda_kernels/cudnn.h"

namespace ebbtide::sim {

// Wraps an operator's kernel at the CUDA key, below ebbtide's hook.
//
// torch's own code runs first. It checks the arguments, allocates the results and temporaries,
// advances the generator and launches kernels, which do nothing. Then the operator's work is done
// here, as one kernel of the machine: its values or tags, its time, and what it reads and writes.
class CudaKernel final : public c10::OperatorKernel {
 public:
  explicit CudaKernel(const c10::OperatorHandle& op);

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys, c10::Stack* stack) const;

 private:
  Signature signature_;
  c10::SafeKernelFunction original_;
  StandIn stand_in_;
};

}  // namespace ebbtide::sim
