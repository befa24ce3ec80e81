// A fused operator, or on an accelerator a foreach one, is one kernel over all its lists, which
// would need every weight and all its state at once. Each index is independent of the others, so it
// can be run in parts with the same bits.
#pragma once

#include <c10/util/FunctionRef.h>

#include "dispatch/operator_traits.h"

namespace ebbtide {

// Calls `run` on a stack for each part of about `largest` bytes, and leaves the joined results on
// `stack`. Returns false, having done nothing, if the call is small or cannot be split.
bool run_in_parts(const OperatorTraits& traits, c10::Stack& stack, Bytes largest,
                  c10::function_ref<void(c10::Stack&)> run);

}  // namespace ebbtide
