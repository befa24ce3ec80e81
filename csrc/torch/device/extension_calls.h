// Functions of pybind11 extensions, which take tensors past the dispatcher.
//
// torch does not report every address that C++ code takes. So a call with a tensor on the
// accelerator runs as one operator. In RAM, the guards see to it.
#pragma once

#include <pybind11/pybind11.h>

namespace ebbtide {

void bind_extension_calls(pybind11::module_& module);

}  // namespace ebbtide
