#include "python/python_errors.h"

#include <ATen/Parallel.h>
#include <pybind11/pybind11.h>

#include "base/errors.h"
#include "os/os.h"

namespace ebbtide {
namespace {

namespace py = pybind11;

py::handle budget_error_type;
py::handle spill_error_type;

[[noreturn]] void raise(py::handle make_error, const char* message, std::int64_t number) {
  const py::gil_scoped_acquire gil;
  // The message may hold a folder's name, in any encoding.
  const auto text = py::reinterpret_steal<py::object>(PyUnicode_DecodeFSDefault(message));
  const py::object error = make_error(text, number);
  PyErr_SetObject(py::type::handle_of(error).ptr(), error.ptr());
  throw py::error_already_set();
}

}  // namespace

void set_error_types(PyObject* budget_error, PyObject* spill_error) {
  budget_error_type = py::handle(budget_error).inc_ref();
  spill_error_type = py::handle(spill_error).inc_ref();
}

void rethrow_for_python() {
  // A worker's parent may hold the GIL, and converts the error itself when it gets there.
  if (at::in_parallel_region() || !budget_error_type || Py_IsInitialized() == 0) throw;
  try {
    throw;
  } catch (const BudgetError& error) {
    raise(budget_error_type, error.what(), error.needed());
  } catch (const Interrupted&) {
    const py::gil_scoped_acquire gil;
    PyErr_SetNone(PyExc_KeyboardInterrupt);
    throw py::error_already_set();
  } catch (const NoRoom& error) {
    C10_THROW_ERROR(OutOfMemoryError, error.what());
  } catch (const SpillError& error) {
    raise(spill_error_type, error.what(), error.code());
  } catch (const os::Error& error) {
    const std::string message = std::string("ebbtide: the system refused to move a tensor (") +
                                error.what() +
                                "). No tensor was lost. Raise `ulimit -d`, `ulimit -v` or "
                                "vm.max_map_count, and run the step again.";
    raise(spill_error_type, message.c_str(), error.code().value());
  }
}

}  // namespace ebbtide
