#pragma once

#include <c10/core/impl/LocalDispatchKeySet.h>
#include <c10/util/flat_hash_map.h>

#include "simulator/kernels/signature.h"

namespace ebbtide::sim {

// While one lives, this thread may work on the bytes that the stream's next kernel would find.
// Nothing that it dispatches reaches BackendSelect, autograd, autocast or a Python mode.
class OnHost {
 public:
  explicit OnHost(StreamId stream);
  OnHost(const OnHost&) = delete;
  OnHost& operator=(const OnHost&) = delete;
  ~OnHost();

 private:
  c10::impl::ForceDispatchKeyGuard keys_;
  int function_state_;
};

// CPU tensors over the bytes of a device's. Those that share a storage there share one here.
class Aliases {
 public:
  Aliases(c10::Device device, StreamId stream) : device_(device), stream_(stream) {}

  // A tensor of the CPU is its own alias.
  at::Tensor of(const at::Tensor& tensor);
  c10::Stack of(Values values);

  // Gives the device's tensors the sizes that a kernel gave their aliases. May run out of memory.
  void apply_resizes();
  // The device tensor for a result: an argument, or else a new copy. May run out of memory.
  at::Tensor adopt(const at::Tensor& result);

 private:
  struct Pair {
    at::Tensor tensor;
    at::Tensor alias;
  };

  c10::DataPtr copy_to_device(const c10::Storage& computed) const;

  c10::Device device_;
  StreamId stream_;
  std::vector<Pair> pairs_;
  // Each pair is entered both ways round, so that the maps also keep both alive.
  ska::flat_hash_map<const c10::TensorImpl*, at::Tensor> other_tensor_;
  ska::flat_hash_map<const c10::StorageImpl*, c10::Storage> other_storage_;
};

}  // namespace ebbtide::sim
