#pragma once

#include "engine/program.h"

namespace ebbtide {

// Python's threads. A pause holds the GIL, and waits until each of them is asleep.
Program& python_program();

}  // namespace ebbtide
