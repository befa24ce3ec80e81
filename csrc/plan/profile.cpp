#include "plan/profile.h"

#include <algorithm>
#include <bit>

namespace ebbtide {
namespace {
constexpr Bytes kNothing = std::numeric_limits<Bytes>::min() / 2;
}

Profile::Profile(const std::vector<Bytes>& values)
    : leaves_(static_cast<int>(std::bit_ceil(values.size()))),
      max_(std::size_t{2} * leaves_, kNothing),
      added_(max_.size()) {
  std::ranges::copy(values, max_.begin() + leaves_);
  for (std::size_t i = leaves_ - 1; i > 0; --i) max_[i] = std::max(max_[2 * i], max_[2 * i + 1]);
}

void Profile::add(Node node, OpIndex from, OpIndex to, Bytes amount) {
  if (from >= to || to <= node.from || node.to <= from) return;
  if (from <= node.from && node.to <= to) {
    added_[node.index] += amount;
    max_[node.index] += amount;
    return;
  }
  add(node.left(), from, to, amount);
  add(node.right(), from, to, amount);
  max_[node.index] =
      added_[node.index] + std::max(max_[node.left().index], max_[node.right().index]);
}

Bytes Profile::max(Node node, OpIndex from, OpIndex to) const {
  if (from >= to || to <= node.from || node.to <= from) return kNothing;
  if (from <= node.from && node.to <= to) return max_[node.index];
  return added_[node.index] + std::max(max(node.left(), from, to), max(node.right(), from, to));
}

OpIndex Profile::last_above(Node node, OpIndex from, OpIndex to, Bytes bound) const {
  if (from >= to || to <= node.from || node.to <= from || max_[node.index] <= bound) {
    return from - 1;
  }
  if (node.to - node.from == 1) return node.from;
  const OpIndex found = last_above(node.right(), from, to, bound - added_[node.index]);
  return found >= from ? found : last_above(node.left(), from, to, bound - added_[node.index]);
}

OpIndex Profile::first_above(Node node, OpIndex from, Bytes bound) const {
  if (node.to <= from || max_[node.index] <= bound) return kAfterStep;
  if (node.to - node.from == 1) return node.from;
  const OpIndex found = first_above(node.left(), from, bound - added_[node.index]);
  return found != kAfterStep ? found : first_above(node.right(), from, bound - added_[node.index]);
}

}  // namespace ebbtide
