// Turning a call that has just run into a recording, from which it can be replayed.
#pragma once

#include "device/torch_device.h"
#include "replay/generators.h"

namespace ebbtide {

// Python's torch.nn.Parameter.
void set_parameter_type(PyObject* type);

// Whether this thread's operators may become part of an autograd graph.
bool in_forward_pass();
// Whether this thread is inside torch.func.grad or vjp.
bool in_functional_grad();

// While one lives, this thread is in an extension's function, which may pass any tensor that it
// makes to a system call with no notice. So none of them gets a recipe.
class UnwatchedExtension : public ThreadFlag<UnwatchedExtension> {};

// Empty if the call cannot be replayed. `results` are its large ones, on `device` or else in RAM.
std::optional<Recording> capture(const OperatorTraits& traits, c10::Stack arguments,
                                 std::span<const Operand> results, const RngUse* rng_use,
                                 TorchDevice* device = nullptr);

}  // namespace ebbtide
