#pragma once

#include <Python.h>

#include <atomic>
#include <mutex>

namespace ebbtide {

// The cap on one accelerator's allocator. It is on wherever the budget binds. Only Python can set
// it, so these take the GIL when it changes, and must not be called under an engine's lock.
class AllocatorCap {
 public:
  // Turns the cap off, and keeps its own reference to a function of one bool, or to None.
  void set_switch(PyObject* function);
  void turn(bool on);

 private:
  PyObject* switch_ = nullptr;  // under the GIL
  std::atomic<bool> on_ = false;
  std::recursive_mutex turning_;
};

}  // namespace ebbtide
