#pragma once

#include <ATen/core/Tensor.h>

#include <vector>

#include "memory/os.h"

namespace ebbtide {

// All of a tensor but its bytes.
class TensorLayout {
 public:
  explicit TensorLayout(const at::Tensor& tensor);

  // Whether that is all there is to it: it is dense, on the CPU, and wraps nothing.
  static bool describes(const at::Tensor& tensor);
  at::Tensor over(c10::Storage storage) const;

 private:
  c10::SmallVector<std::int64_t, 4> sizes_;
  c10::SmallVector<std::int64_t, 4> strides_;
  std::int64_t offset_;
  caffe2::TypeMeta dtype_;
  bool wrapped_number_;  // a Python scalar, which counts for less in type promotion
  bool requires_grad_;   // some kernels pick their algorithm by it
};

// A copy of a small storage. Kernels pick their code by alignment, so it keeps the original's.
class Snapshot {
 public:
  explicit Snapshot(os::Span bytes);

  os::Span bytes() const { return bytes_; }

 private:
  std::unique_ptr<std::byte[]> buffer_;  // NOLINT(*-avoid-c-arrays)
  os::Span bytes_;
};

}  // namespace ebbtide
