// Python's ways to a tensor's bytes in RAM that pass no operator.
//
// Each tells the engine first, which rebuilds a dropped storage on the calling thread. So none of
// them depends on a signal, whatever handlers and masks the program has set.
#pragma once

#include <pybind11/pybind11.h>

namespace ebbtide {

void bind_ram_routes(pybind11::module_& module);

}  // namespace ebbtide
