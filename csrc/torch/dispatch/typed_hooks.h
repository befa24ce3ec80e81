#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include "dispatch/boxed_hook.h"

namespace ebbtide {

// Boxing an operator's arguments costs more than the rest of the hook, and `x * 2` runs four
// operators. So built-in ones with a common signature get a hook that takes them as they are.
// Empty for any other. `displaced` is the kernel that it must run, if there is one. `boxed`, which
// must outlive it, serves while an accelerator is managed.
std::optional<c10::KernelFunction> make_typed_hook(const c10::OperatorHandle& op,
                                                   const OperatorTraits& traits,
                                                   const c10::KernelFunction* displaced,
                                                   BoxedHook& boxed);

}  // namespace ebbtide
