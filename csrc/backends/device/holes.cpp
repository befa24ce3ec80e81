#include "backends/device/holes.h"

#include <algorithm>
#include <functional>
#include <set>
#include <vector>

namespace ebbtide {
namespace {

constexpr std::size_t kMostTried = 32;

// The hole before occupant `index`, or before the end.
Bytes hole_start(std::span<const Occupant> occupants, std::size_t index) {
  return index == 0 ? 0 : occupants[index - 1].end();
}

Bytes hole_end(std::span<const Occupant> occupants, std::size_t index, Bytes length) {
  return index == occupants.size() ? length : occupants[index].offset;
}

// Largest first, each to the smallest hole that takes it, as the allocator would put them.
bool can_be_cleared(std::span<const Occupant> occupants, Bytes length, const Window& window) {
  std::multiset<Bytes> holes;
  for (std::size_t i = 0; i <= occupants.size(); ++i) {
    const Bytes end = hole_end(occupants, i, length);
    const Bytes size =
        (i == window.first ? std::min(end, window.from) : end) - hole_start(occupants, i);
    if (size > 0 && (i <= window.first || i > window.last)) holes.insert(size);
  }
  std::vector<Bytes> sizes;
  for (std::size_t i = window.first; i < window.last; ++i) sizes.push_back(occupants[i].size);
  std::ranges::sort(sizes, std::greater());
  for (const Bytes size : sizes) {
    const auto hole = holes.lower_bound(size);
    if (hole == holes.end()) return false;
    holes.insert(holes.extract(hole).value() - size);
  }
  return true;
}

// A window that takes most of the segment leaves no whole hole outside it, so this one starts in
// the middle of a hole. The allocator serves a request from a hole's start.
std::optional<Window> window_at_end(std::span<const Occupant> occupants, Bytes length, Bytes size) {
  if (size <= length / 2) return std::nullopt;
  const auto inside = std::ranges::find_if(
      occupants, [&](const Occupant& occupant) { return occupant.end() > length - size; });
  const Window window{length - size, length, static_cast<std::size_t>(inside - occupants.begin()),
                      occupants.size()};
  const bool possible = std::all_of(inside, occupants.end(), std::mem_fn(&Occupant::movable)) &&
                        can_be_cleared(occupants, length, window);
  return possible ? std::optional(window) : std::nullopt;
}

}  // namespace

Bytes largest_hole(std::span<const Occupant> occupants, Bytes length) {
  Bytes largest = 0;
  for (std::size_t i = 0; i <= occupants.size(); ++i) {
    largest = std::max(largest, hole_end(occupants, i, length) - hole_start(occupants, i));
  }
  return largest;
}

std::optional<Window> cheapest_window(std::span<const Occupant> occupants, Bytes length, Bytes size,
                                      Fit fit) {
  Bytes vacant = length;
  for (const Occupant& occupant : occupants) vacant -= occupant.size;
  if (vacant < size) return std::nullopt;
  // A block as large as the window would only pass the problem on.
  const Bytes largest = fit == Fit::kAtOnce ? largest_hole(occupants, length) : size / 2;
  std::vector<std::pair<Bytes, Window>> candidates;
  Bytes inside = 0;
  for (std::size_t first = 0, last = 0; first <= occupants.size(); ++first) {
    if (last < first) last = first;
    const Bytes from = hole_start(occupants, first);
    const auto too_short = [&] { return hole_end(occupants, last, length) - from < size; };
    while (too_short() && last < occupants.size() && occupants[last].movable &&
           occupants[last].size <= largest) {
      inside += occupants[last++].size;
    }
    if (!too_short()) {
      candidates.push_back({inside, {from, hole_end(occupants, last, length), first, last}});
    }
    if (first < last) inside -= occupants[first].size;
  }
  std::ranges::stable_sort(candidates, {}, [](const auto& candidate) { return candidate.first; });
  candidates.resize(std::min(candidates.size(), kMostTried));
  for (const auto& [bytes, window] : candidates) {
    if (fit == Fit::kInSum || can_be_cleared(occupants, length, window)) return window;
  }
  return fit == Fit::kAtOnce ? window_at_end(occupants, length, size) : std::nullopt;
}

}  // namespace ebbtide
