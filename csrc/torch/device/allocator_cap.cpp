#include "device/allocator_cap.h"

#include <pybind11/pybind11.h>

#include <atomic>
#include <mutex>

namespace ebbtide {
namespace {

namespace py = pybind11;

py::handle cap_switch;  // under the GIL
std::atomic<bool> capped{false};

}  // namespace

void set_cap_switch(PyObject* function) {
  switch_cap(false);
  std::exchange(cap_switch, py::handle(function).inc_ref()).dec_ref();
}

void switch_cap(bool on) {
  if (capped.load(std::memory_order_relaxed) == on || Py_IsInitialized() == 0) return;
  const py::gil_scoped_acquire gil;
  // The function may let go of the GIL, and a second switch must not overtake it.
  static std::recursive_mutex mutex;
  std::unique_lock lock(mutex, std::defer_lock);
  {
    const py::gil_scoped_release waiting;
    lock.lock();
  }
  if (capped == on) return;
  if (cap_switch && !cap_switch.is_none()) py::reinterpret_borrow<py::object>(cap_switch)(on);
  capped = on;
}

}  // namespace ebbtide
