#pragma once

#include <ATen/core/Tensor.h>

#include <vector>

#include "backends/device/device_block.h"
#include "device/torch_device.h"

namespace ebbtide {

// Offsets in a storage.
struct ByteRange {
  Bytes begin = 0;
  Bytes end = 0;

  Bytes size() const { return end - begin; }
  bool contains(ByteRange other) const { return begin <= other.begin && other.end <= end; }
};

// All of a tensor but its bytes.
class TensorLayout {
 public:
  explicit TensorLayout(const at::Tensor& tensor);

  // Whether that is all there is to it: it is dense, and wraps nothing.
  static bool describes(const at::Tensor& tensor);
  bool on_cpu() const { return on_cpu_; }
  c10::IntArrayRef sizes() const { return sizes_; }
  c10::IntArrayRef strides() const { return strides_; }
  caffe2::TypeMeta dtype() const { return dtype_; }
  Bytes item() const { return static_cast<Bytes>(dtype_.itemsize()); }
  // From its first element to its last. It must have some.
  ByteRange bytes() const;
  // What may decide a kernel's path, whatever the sizes: its rank, where it is a scalar, and which
  // dimensions are broadcast, innermost or of size 1.
  Hash kind() const;

  at::Tensor over(c10::Storage storage, const TorchDevice* device) const;

  // As the tensor's methods of these names.
  void narrow(int dim, std::int64_t start, std::int64_t length);
  void expand(c10::IntArrayRef sizes);
  void unsqueeze(int dim);
  // Makes one dimension of this and the next.
  bool can_merge(int dim) const;
  void merge(int dim);
  // For a storage that holds the bytes from this offset on.
  void start_at(Bytes offset) { offset_ -= offset / item(); }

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

  // Returns the copy that must then fill it, on the current stream. Throws NoRoom.
  Device::Copy allocate(Device& device);
};

}  // namespace ebbtide
