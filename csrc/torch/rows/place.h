#pragma once

#include <c10/util/FunctionRef.h>

#include "engine_registry.h"

namespace ebbtide {

// RAM or one accelerator: what differs between them for code that runs kernels of its own within an
// operation. None of this may be called under the engine's lock.
class Place {
 public:
  // Empty if no engine serves the device.
  static std::optional<Place> of(c10::Device device);

  Engine& engine() const { return accelerator_ != nullptr ? accelerator_->engine() : cpu_engine(); }
  Accelerator* accelerator() const { return accelerator_; }
  TorchDevice* torch_device() const {
    return accelerator_ != nullptr ? &accelerator_->device : nullptr;
  }
  c10::Device device() const {
    return accelerator_ != nullptr ? accelerator_->device.id() : c10::kCPU;
  }
  Context context() const;

  // Empty unless the engine manages the storage, or in RAM may come to.
  std::optional<Operand> operand(c10::StorageImpl* storage, Operation* maker = nullptr) const;
  c10::Storage borrow(os::Span bytes) const;
  // Gives an empty storage the engine's new, deferred one.
  void attach(c10::StorageImpl* storage, os::Span bytes) const;

  // The bytes that a block should take in its widest tensor, if there is that much room in all.
  Bytes block_size(Bytes room) const;
  // Runs kernels that take `scratch` at once. On an accelerator they run again if memory runs out.
  // The time of work of one `family` depends on its `size` alone.
  void launch(Operation& operation, Hash family, std::int64_t size, Bytes scratch,
              c10::function_ref<void()> kernels) const;

 private:
  explicit Place(Accelerator* accelerator) : accelerator_(accelerator) {}

  Accelerator* accelerator_;
};

// A contiguous tensor's bytes. This does not count as taking its address.
os::Span span_of(const at::Tensor& tensor);

}  // namespace ebbtide
