#pragma once

#include <pybind11/pybind11.h>

namespace ebbtide {

// What the tests need to drive the engine harder than any budget does.
void bind_stress(pybind11::module_& module);

// For tests: in sessions made from now on, each step waits for its plan.
inline bool plans_at_once = false;

}  // namespace ebbtide
