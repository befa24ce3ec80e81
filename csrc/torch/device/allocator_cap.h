#pragma once

#include <Python.h>

#include <atomic>
#include <mutex>
#include <optional>

#include "base/units.h"

namespace ebbtide {

// The cap on one accelerator's allocator. It is on wherever the budget binds. Only Python can set
// it, so these take the GIL when it changes, and must not be called under an engine's lock.
class AllocatorCap {
 public:
  // Turns the cap off, and keeps its own reference to a function, or to None. That function gets
  // the cap in bytes, or None.
  void set_switch(PyObject* function);
  void turn(bool on);
  // This one may be called under a lock. `update` then tells the allocator.
  void set_size(Bytes size) { size_ = size; }
  void update();

 private:
  void apply(std::optional<bool> on);

  PyObject* switch_ = nullptr;  // under the GIL
  std::atomic<bool> on_ = false;
  std::atomic<Bytes> size_ = 0;
  std::recursive_mutex turning_;
};

}  // namespace ebbtide
