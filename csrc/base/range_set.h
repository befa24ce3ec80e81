#pragma once

#include <map>
#include <optional>

#include "base/units.h"

namespace ebbtide {

// A set of a file's offsets, kept as ranges that neither overlap nor touch.
class RangeSet {
 public:
  void add(Bytes offset, Bytes size);
  // Returns how much of the range was in the set.
  Bytes remove(Bytes offset, Bytes size);

  Bytes total() const { return total_; }
  // How much of the range is in the set.
  Bytes overlap(Bytes offset, Bytes size) const;
  // The lowest offset that starts `size` bytes of the set.
  std::optional<Bytes> first_fit(Bytes size) const;

 private:
  using Ranges = std::map<Bytes, Bytes>;  // from start to end
  Ranges::const_iterator first_ending_after(Bytes offset) const;

  Ranges ranges_;
  Bytes total_ = 0;
};

}  // namespace ebbtide
