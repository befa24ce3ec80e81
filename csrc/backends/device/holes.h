// Which blocks to move within a segment, so that a larger one fits. Pure.
#pragma once

#include <optional>
#include <span>

#include "base/units.h"

namespace ebbtide {

struct Occupant {
  Bytes offset = 0;
  Bytes size = 0;
  bool movable = false;

  Bytes end() const { return offset + size; }
};

// The range [from, to), which holds the occupants [first, last).
struct Window {
  Bytes from = 0;
  Bytes to = 0;
  std::size_t first = 0;
  std::size_t last = 0;
};

// The occupants are in order, and lie within `length`.
Bytes largest_hole(std::span<const Occupant> occupants, Bytes length);

enum class Fit {
  kAtOnce,  // each occupant fits in a hole outside the window
  kInSum,   // the holes outside are enough in sum
};
// A window of at least `size` with few bytes in it, all of them movable.
std::optional<Window> cheapest_window(std::span<const Occupant> occupants, Bytes length, Bytes size,
                                      Fit fit);

}  // namespace ebbtide
