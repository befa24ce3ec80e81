// Saving and restoring the random state around a replay or a retry.
#pragma once

#include <ATen/core/Generator.h>

#include <mutex>

#include "dispatch/operator_traits.h"

namespace ebbtide {

// One call of a random operator. Every such call that a hook sees must have one, from before it
// runs until it has.
class RngUse {
 public:
  RngUse();
  RngUse(const RngUse&) = delete;
  RngUse& operator=(const RngUse&) = delete;
  ~RngUse();

  // Call before the operator runs on that device.
  void save_generator(const OperatorTraits& traits, c10::ArrayRef<c10::IValue> arguments,
                      c10::Device device = c10::kCPU);
  // As it was before. Empty if another thread drew numbers meanwhile, perhaps from the same one.
  std::optional<at::Generator> generator() const;
  // Undoes the draws since it was saved.
  void rewind();

 private:
  const bool outermost_;
  const std::uint64_t number_;
  const bool alone_;
  std::optional<at::Generator> used_;
  std::optional<at::Generator> saved_;
};

// Held while an operator draws random numbers on that accelerator.
std::recursive_mutex& device_rng_mutex(c10::Device device);

// For a kernel that takes no generator: while this lives, the device's default one has that state.
class DefaultRngOverride {
 public:
  DefaultRngOverride(c10::Device device, const at::Generator& state);
  DefaultRngOverride(const DefaultRngOverride&) = delete;
  DefaultRngOverride& operator=(const DefaultRngOverride&) = delete;
  ~DefaultRngOverride();

 private:
  const std::lock_guard<std::recursive_mutex> alone_;
  at::Generator generator_;
  std::optional<at::Generator> own_state_;
  at::Tensor own_bytes_;  // where the generator cannot swap its state
};

}  // namespace ebbtide
