// Turning a call that has just run into a recording, from which it can be replayed.
#pragma once

#include <ATen/core/Generator.h>

#include "operator_traits.h"

namespace ebbtide {

// Whether this thread's operators may become part of an autograd graph.
bool in_forward_pass();

// One call of a random operator. Every such call that a hook sees must have one, from before it
// runs until it has.
class Draw {
 public:
  Draw();
  Draw(const Draw&) = delete;
  Draw& operator=(const Draw&) = delete;
  ~Draw();

  // Call before the operator runs.
  void save_generator(const OperatorTraits& traits, c10::ArrayRef<c10::IValue> arguments);
  // As it was before. Empty if another thread drew numbers meanwhile, perhaps from the same one.
  std::optional<at::Generator> generator() const;

 private:
  const std::uint64_t number_;
  const bool alone_;
  std::optional<at::Generator> saved_;
};

// Empty if the call cannot be replayed. `results` are its large ones.
std::optional<Recording> capture(const OperatorTraits& traits, c10::Stack arguments,
                                 std::span<const Operand> results, const Draw* draw = nullptr);

}  // namespace ebbtide
