#pragma once

#include "simulator/kernels/signature.h"

namespace ebbtide::sim {

inline bool is_on_device(const at::Tensor& tensor) {
  return !tensor.is_cpu() && tensor.layout() == at::kStrided;
}

// From the first element to the last, gaps included.
Span span_of(const at::Tensor& tensor);

// The device memory that one run of an operator reads and writes.
struct Footprint {
  Footprint(const Signature& signature, Values arguments, Values results);

  // With no time and no body.
  Kernel kernel;
  double bytes_read = 0;
  double bytes_written = 0;
};

// Reports each argument whose memory is not allocated. Call it before the results are allocated,
// since one of them may get the address.
bool report_strays(const Signature& signature, Values arguments, StreamId stream);

}  // namespace ebbtide::sim
