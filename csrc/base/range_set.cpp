#include "base/range_set.h"

#include <algorithm>

namespace ebbtide {

RangeSet::Ranges::const_iterator RangeSet::first_ending_after(Bytes offset) const {
  const auto next = ranges_.upper_bound(offset);
  return next != ranges_.begin() && std::prev(next)->second > offset ? std::prev(next) : next;
}

void RangeSet::add(Bytes offset, Bytes size) {
  Bytes end = offset + size;
  auto range = first_ending_after(offset - 1);
  for (; range != ranges_.end() && range->first <= end; range = ranges_.erase(range)) {
    offset = std::min(offset, range->first);
    end = std::max(end, range->second);
    total_ -= range->second - range->first;
  }
  ranges_.emplace_hint(range, offset, end);
  total_ += end - offset;
}

Bytes RangeSet::remove(Bytes offset, Bytes size) {
  if (size == 0) return 0;
  const Bytes end = offset + size;
  Bytes removed = 0;
  for (auto range = first_ending_after(offset); range != ranges_.end() && range->first < end;) {
    const auto [first, last] = *range;
    range = ranges_.erase(range);
    if (first < offset) ranges_.emplace_hint(range, first, offset);
    if (last > end) ranges_.emplace_hint(range, end, last);
    removed += std::min(last, end) - std::max(first, offset);
  }
  total_ -= removed;
  return removed;
}

Bytes RangeSet::overlap(Bytes offset, Bytes size) const {
  const Bytes end = offset + size;
  Bytes sum = 0;
  for (auto range = first_ending_after(offset); range != ranges_.end() && range->first < end;
       ++range) {
    sum += std::min(range->second, end) - std::max(range->first, offset);
  }
  return sum;
}

std::optional<Bytes> RangeSet::first_fit(Bytes size) const {
  for (const auto& [start, end] : ranges_) {
    if (end - start >= size) return start;
  }
  return std::nullopt;
}

}  // namespace ebbtide
