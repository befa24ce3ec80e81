#pragma once

#include <Python.h>

namespace ebbtide {

// Keeps its own references.
void set_error_types(PyObject* budget_error, PyObject* spill_error);

// Call in a catch block, without the engine's lock. Throws the engine's errors as their Python
// classes, which torch passes on unchanged, and any other exception as it is.
[[noreturn]] void rethrow_for_python();

}  // namespace ebbtide
