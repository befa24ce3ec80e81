// Telling a lack of memory on the managed device from a kernel's other errors.
#pragma once

#include <c10/core/Device.h>

namespace ebbtide {

// Call in a catch block. Throws NoRoom if `device` ran out of memory, whether C++ or Python says
// so. Any other error goes on as it is. Only a Python error makes it take the GIL.
[[noreturn]] void rethrow_as_no_room(c10::Device device);

// Call in the catch block of a runtime_error, for an operator that a kernel called. If that kernel
// is in Python, the engine's errors cross it as plain RuntimeErrors, and `rethrow_as_no_room` gives
// back their types.
void remember_nested_error();

}  // namespace ebbtide
