// Telling a lack of memory on one device from a kernel's other errors.
#pragma once

#include "device/torch_device.h"

namespace ebbtide {

// Call in a catch block. Throws NoRoom if `device` ran out of memory, whether C++ or Python says
// so. Any other error goes on as it is. Only a Python error makes it take the GIL.
//
// An error that names no device is taken to come from the one that the call's result is for.
[[noreturn]] void rethrow_as_no_room(const TorchDevice& device, bool has_result = true);

// Call in the catch block of a runtime_error, for an operator that a kernel called. If that kernel
// is in Python, the engine's errors cross it as plain RuntimeErrors, and `rethrow_as_no_room` gives
// back their types.
void remember_nested_error();
// Call in the catch block of a Python error. It rethrows that, as the engine's own if it was one.
[[noreturn]] void rethrow_nested_error();

}  // namespace ebbtide
