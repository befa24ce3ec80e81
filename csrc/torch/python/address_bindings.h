// The routes to a device storage's address that start in Python: `data_ptr`, DLPack's C exchange
// interface, and torch's own calls to NCCL.
#pragma once

#include <pybind11/pybind11.h>

namespace ebbtide {

void bind_addresses(pybind11::module_& module);

}  // namespace ebbtide
