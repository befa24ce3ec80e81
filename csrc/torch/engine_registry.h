#pragma once

#include "backends/cpu/cpu_backend.h"

namespace ebbtide {

// The runtime for RAM, joined to torch. It is never destroyed, because tensors die at any time
// up to the end of the process.
CpuRuntime& runtime();

// Installs the allocator, the operator hook and the fork handlers, once and for good.
void install();
// The operator hook alone, which is all that an accelerator needs.
void install_hooks();

}  // namespace ebbtide
