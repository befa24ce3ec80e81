#pragma once

#include <ATen/core/Tensor.h>

#include <vector>

#include "backends/device/device_block.h"
#include "device/torch_device.h"

namespace ebbtide {

// All of a tensor but its bytes.
class TensorLayout {
 public:
  explicit TensorLayout(const at::Tensor& tensor);

  // Whether that is all there is to it: it is dense, and wraps nothing.
  static bool describes(const at::Tensor& tensor);
  bool on_cpu() const { return on_cpu_; }
  at::Tensor over(c10::Storage storage, const TorchDevice* device) const;

 private:
  c10::SmallVector<std::int64_t, 4> sizes_;
  c10::SmallVector<std::int64_t, 4> strides_;
  std::int64_t offset_;
  caffe2::TypeMeta dtype_;
  bool on_cpu_;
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

// A small storage on an accelerator, and then a copy of it there.
struct DeviceSnapshot {
  os::Span original;
  std::unique_ptr<DeviceBlock> copy;  // null until it is made, and for no bytes
};

}  // namespace ebbtide
