#pragma once

#include <pybind11/pybind11.h>

namespace ebbtide {

// What the tests need to drive the engine for RAM harder than any budget does.
void bind_stress(pybind11::module_& module);

}  // namespace ebbtide
