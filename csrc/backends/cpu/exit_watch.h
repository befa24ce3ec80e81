#pragma once

#include "base/units.h"

namespace ebbtide {

// The libraries' destructors page in about 100 MiB of code, each page for one use.
inline constexpr Bytes kCodeAtExit = 160 * kMiB;

// Holds the budget while the process exits. If that code might not fit, this releases the code and
// the heap's free memory now, and starts a thread that releases code again as needed, until the
// process is gone.
void watch_exit(Bytes budget) noexcept;

}  // namespace ebbtide
