#pragma once

#include <c10/util/FunctionRef.h>

#include "dispatch/operator_traits.h"

namespace ebbtide {

// What a hook does around its operator while the accelerator's runtime has work. `run` calls the
// kernel on a stack, and may be called more than once.
void intercept_on_device(const OperatorTraits& traits, c10::Stack& stack,
                         c10::function_ref<void(c10::Stack&)> run);

}  // namespace ebbtide
