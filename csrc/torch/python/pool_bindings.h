// The engine's side of ebbtide.PinnedMemoryPool.
#pragma once

#include <pybind11/pybind11.h>

#include "backends/device/host/pinned_pool.h"

namespace ebbtide {

void bind_pool(pybind11::module_& module);
// Of an `_engine.Pool`, or null for None.
std::shared_ptr<PinnedPool> blocks_of(pybind11::handle pool);

}  // namespace ebbtide
