#pragma once

#include <c10/util/ScopeExit.h>
#include <pybind11/pybind11.h>

#include "python/python_errors.h"
#include "replay/operator_replay.h"

namespace ebbtide {

// An engine may wait for a disk, or for an operator that needs the GIL.
template <typename Function>
auto without_gil(Function function) {
  try {
    const auto tidy = c10::make_scope_exit(&free_foreign_inputs);
    const pybind11::gil_scoped_release release;
    return function();
  } catch (...) {
    rethrow_for_python();
  }
}

}  // namespace ebbtide
