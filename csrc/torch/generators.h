// Saving and restoring the random state around a replay or a retry.
#pragma once

#include <ATen/core/Generator.h>

#include <mutex>

#include "operator_traits.h"

namespace ebbtide {

// One call of a random operator. Every such call that a hook sees must have one, from before it
// runs until it has.
class Draw {
 public:
  Draw();
  Draw(const Draw&) = delete;
  Draw& operator=(const Draw&) = delete;
  ~Draw();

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

// Held while an operator draws on the accelerator.
std::recursive_mutex& device_draws();

// For a kernel that takes no generator: while this lives, the device's default one has that state.
class LentState {
 public:
  LentState(c10::Device device, const at::Generator& state);
  LentState(const LentState&) = delete;
  LentState& operator=(const LentState&) = delete;
  ~LentState();

 private:
  const std::lock_guard<std::recursive_mutex> alone_{device_draws()};
  at::Generator generator_;
  std::optional<at::Generator> own_state_;
  at::Tensor own_bytes_;  // where the generator cannot swap its state
};

}  // namespace ebbtide
