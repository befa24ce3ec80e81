#pragma once

#include <algorithm>
#include <vector>

#include "backends/device/holes.h"
#include "os/os.h"

namespace ebbtide {

// The allocator's segments that were made for the engine, seen as one range of addresses with
// walls in it.
class Segments {
 public:
  static bool holds(os::Span range, const std::byte* address) {
    return !std::less()(address, range.data) && std::less()(address, range.end());
  }

  void add(os::Span segment) {
    all_.insert(std::ranges::upper_bound(all_, segment.data, std::less(), &os::Span::data),
                segment);
  }
  template <typename Predicate>
  void remove_if(Predicate predicate) {
    std::erase_if(all_, predicate);
  }

  bool empty() const { return all_.empty(); }
  std::size_t count() const { return all_.size(); }
  bool hold(const std::byte* address) const {
    return std::ranges::any_of(all_, [&](os::Span segment) { return holds(segment, address); });
  }

  // These four need at least one.
  Bytes smallest() const { return std::ranges::min(all_, {}, &os::Span::size).size; }
  Bytes largest() const { return std::ranges::max(all_, {}, &os::Span::size).size; }
  os::Span range() const { return {all_.front().data, all_.back().end() - all_.front().data}; }
  // What lies between them. Even where that is nothing, no block reaches across.
  std::vector<Occupant> walls() const {
    std::vector<Occupant> found;
    for (std::size_t i = 1; i < all_.size(); ++i) {
      found.push_back({all_[i - 1].end() - all_.front().data, all_[i].data - all_[i - 1].end()});
    }
    return found;
  }

 private:
  std::vector<os::Span> all_;  // by address
};

}  // namespace ebbtide
