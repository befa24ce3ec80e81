// Memory that is set aside for the moment when the heap runs out.
//
// The engine's bookkeeping allocates where it cannot fail or undo, as when a tensor is freed. So an
// `operator new` that fails gets a piece of the reserve and succeeds, and the next operator, which
// can be refused cleanly, reports the shortage. The reserve is never touched, so it is not
// resident.
#pragma once

#include "base/units.h"

namespace ebbtide::heap_reserve {

// Becomes the process's new-handler, in front of the one that it has. Call it once.
void install() noexcept;

// For C code, which calls no new-handler. Draws on the reserve until malloc has `size` bytes to
// give, and returns whether it has.
[[nodiscard]] bool make_room(Bytes size) noexcept;

// Takes back what was given out, and returns whether the system allowed that.
[[nodiscard]] bool refill() noexcept;

}  // namespace ebbtide::heap_reserve
