#pragma once

#include "dispatch/interceptor.h"

namespace ebbtide {

// Intercepts an operator on each managed accelerator that it involves, in the order of their
// indices. `run` calls its kernel, and may be called more than once.
void intercept_on_accelerators(const OperatorTraits& traits, c10::Stack& stack, RunKernel run);

}  // namespace ebbtide
