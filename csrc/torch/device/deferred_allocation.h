#pragma once

#include <c10/util/FunctionRef.h>

#include "dispatch/operator_traits.h"

namespace ebbtide {

// If the operator only allocates, as `empty` does, and its result would take most of the
// accelerator's budget, replaces its arguments by a tensor that gets its memory when it is first
// used. Returns whether it did. `run` calls the operator's kernel.
bool defer_allocation(const OperatorTraits& traits, c10::Stack& stack,
                      c10::function_ref<void(c10::Stack&)> run);

}  // namespace ebbtide
