#pragma once

#include "runtime/runtime.h"

namespace ebbtide {

// The process's runtime, joined to torch. It is never destroyed, because tensors die at any time
// up to the end of the process.
Runtime& runtime();

// Installs the allocator, the operator hook and the fork handlers, once and for good.
void install();

}  // namespace ebbtide
