// Which module, source line and phase of training an operator comes from. It reads the thread's
// Python frames, so it needs no hook on a module, and runs no Python.
#pragma once

#include <pybind11/pytypes.h>

#include "engine/engine.h"

namespace ebbtide {

// An origin's fields:
//   phase  one of these
//   site   an index into `sites()`
//   model  numbers the outermost modules that have parts or parameters
//   call   numbers the calls of those
//   node   in a backward pass, the running node's number; else the next number to be given out
enum class Phase { kOther, kForward, kBackward, kOptimizer };

// The code of a module's call and of an optimizer's step, and parts of the paths of the files whose
// lines are passed over.
void watch_frames(pybind11::handle module_call, pybind11::handle optimizer_step,
                  const pybind11::list& libraries);
// Tuples of a module's name, a file and a line. The name, or the other two, may be None.
pybind11::list sites();

// Call once the operation has ended, and holds no storage that a thread with the GIL might await.
void note_origin(Engine& engine, const Operation& operation) noexcept;

}  // namespace ebbtide
