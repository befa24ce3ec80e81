#include "device/allocator_cap.h"

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <utility>

namespace ebbtide {

void AllocatorCap::set_switch(PyObject* function) {
  turn(false);
  const pybind11::gil_scoped_acquire gil;
  Py_XDECREF(std::exchange(switch_, Py_NewRef(function)));
}

void AllocatorCap::turn(bool on) {
  if (on_.load(std::memory_order_relaxed) != on) apply(on);
}

void AllocatorCap::update() { apply(std::nullopt); }

void AllocatorCap::apply(std::optional<bool> on) {
  if (Py_IsInitialized() == 0) return;
  const pybind11::gil_scoped_acquire gil;
  // The function may let go of the GIL, and a second call must not overtake it.
  std::unique_lock lock(turning_, std::defer_lock);
  {
    const pybind11::gil_scoped_release waiting;
    lock.lock();
  }
  if (on ? on_ == *on : !on_) return;
  const bool capped = on.value_or(true);
  if (switch_ != nullptr && switch_ != Py_None) {
    pybind11::reinterpret_borrow<pybind11::object>(switch_)(capped ? std::optional(size_.load())
                                                                   : std::nullopt);
  }
  on_ = capped;
}

}  // namespace ebbtide
