#pragma once

#include <pybind11/pybind11.h>

namespace ebbtide {

// Sessions, and what a program may ask for single storages.
void bind_sessions(pybind11::module_& module);

}  // namespace ebbtide
