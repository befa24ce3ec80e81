// The cap on the accelerator's allocator. It is on wherever the budget binds. Only Python can set
// it, so these take the GIL when it changes, and must not be called under the runtime's lock.
#pragma once

#include <Python.h>

namespace ebbtide {

// With the GIL. Keeps its own reference to a function of one bool, or to None.
void set_cap_switch(PyObject* function);
void switch_cap(bool on);

}  // namespace ebbtide
