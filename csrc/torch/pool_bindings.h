// The engine's side of ebbtide.PinnedMemoryPool.
#pragma once

#include <pybind11/pybind11.h>

namespace ebbtide {

void bind_pool(pybind11::module_& module);

}  // namespace ebbtide
