// The engine's side of the manual controls.
#pragma once

#include <pybind11/pybind11.h>

namespace ebbtide {

void bind_hints(pybind11::module_& module);

}  // namespace ebbtide
