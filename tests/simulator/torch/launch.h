#pragma once

#include <ATen/core/ivalue.h>
#include <c10/core/impl/LocalDispatchKeySet.h>
#include <c10/util/flat_hash_map.h>

#include "simulator/torch/backend.h"

namespace ebbtide::sim {

// One kernel on the current stream. Its work is done at once, by the calling thread, on CPU aliases
// of the device's bytes; in hollow mode the aliases are meta tensors. The device is told
// afterwards.
//
// In order: alias every argument, compute, adopt every result, finish.
class Launch {
 public:
  enum class Use { kRead, kOverwrite, kUpdate };

  explicit Launch(std::string_view name) : kernel_{.name = name} {}

  bool hollow() const { return config_.hollow; }
  c10::Device host_device() const { return hollow() ? c10::kMeta : c10::kCPU; }

  // Alias what is written first: asking for a mutable pointer may move the bytes.
  at::Tensor alias(const at::Tensor& tensor, Use use);

  // Nothing that `work` dispatches reaches BackendSelect, autograd, autocast or a Python mode.
  void compute(c10::function_ref<void()> work);

  // Applies what the kernel did to the sizes of out= arguments. May run out of memory.
  void resize_outputs();
  // The device tensor for a result. May run out of memory.
  at::Tensor adopt(const at::Tensor& result);
  // False if the allocator has no room for it.
  bool try_workspace(size_t size);

  bool has_written() const { return !kernel_.writes.empty(); }
  // A gather reads about as much as it writes, however large its source.
  void finish(double flops = 0, bool gathers = false);

 private:
  struct Output {
    at::Tensor tensor;
    at::Tensor alias;
    const void* alias_data;
  };

  c10::Storage alias_storage(const c10::Storage& storage);
  // Returns poison for the kernel to work on.
  c10::Storage report_stray(const at::Tensor& tensor, Span span, Use use);
  void declare(const at::Tensor& tensor, Span span, Use use);

  Kernel kernel_;
  Config config_ = device().config();
  StreamId stream_ = current_stream();
  double bytes_read_ = 0;
  double bytes_written_ = 0;
  c10::DataPtr workspace_;
  std::vector<Output> outputs_;
  // Results on both sides, which must outlive what is declared of them.
  std::vector<at::Tensor> adopted_;
  // Each pair is entered both ways round, so that the maps also keep both alive.
  ska::flat_hash_map<const c10::TensorImpl*, at::Tensor> other_tensor_;
  ska::flat_hash_map<const c10::StorageImpl*, c10::Storage> other_storage_;
};

}  // namespace ebbtide::sim
