#include "backends/cpu/pages/page_arena.h"

#include <algorithm>

namespace ebbtide {
namespace {

Bytes huge_part(Bytes size) { return round_down(size, os::kHugePage); }

// Fills `frames` up to `end`, with fresh pages where the pieces fall short.
void fill(Frames& frames, std::vector<os::Span>& pieces, Bytes end) {
  for (const os::Span piece : std::exchange(pieces, {})) {
    if (!frames.try_append(piece)) os::unmap(piece);
  }
  frames.append_fresh(end - frames.filled());
}

}  // namespace

Frames PageArena::take(Bytes size) {
  const std::lock_guard lock(mutex_);
  const auto [first, last] = by_size_.equal_range(size);
  // The newest is the likeliest to be in the processor's caches.
  Frames frames = first != last ? remove(std::prev(last)->second) : assemble(size);
  in_use_ += size;
  most_in_use_ = std::max(most_in_use_, in_use_);
  lately_in_use_ = std::max(lately_in_use_, in_use_);
  return frames;
}

void PageArena::give(Frames frames) noexcept {
  const std::lock_guard lock(mutex_);
  const Bytes size = frames.size();
  in_use_ -= size;
  if (held() + size > cap_) {
    frames = Frames();
    return;
  }
  idle_ += size;
  by_size_.emplace(size, by_age_.insert(by_age_.end(), std::move(frames)));
}

void PageArena::set_cap(Bytes cap) {
  const std::lock_guard lock(mutex_);
  cap_ = cap;
  shrink_to(cap);
}

void PageArena::release_idle() {
  const std::lock_guard lock(mutex_);
  shrink_to(0);
  most_in_use_ = in_use_;
}

void PageArena::release_unneeded() {
  const std::lock_guard lock(mutex_);
  most_in_use_ = std::max(std::exchange(lately_in_use_, in_use_), in_use_);
  shrink_to(most_in_use_);
}

Bytes PageArena::in_use() const {
  const std::lock_guard lock(mutex_);
  return in_use_;
}

Frames PageArena::assemble(Bytes size) {
  const Bytes huge = huge_part(size);
  Frames frames(size);
  std::vector<os::Span> huge_pieces;
  std::vector<os::Span> small_pieces;
  if (Frames::total_pieces() < os::max_mappings() / 4) {
    gather(huge, size - huge);
    huge_pieces = huge_.take(huge);
    small_pieces = small_.take(size - huge);
  }
  shrink_to(cap_ - size);
  try {
    fill(frames, huge_pieces, huge);
  } catch (...) {
    for (const os::Span piece : small_pieces) small_.add(piece);
    throw;
  }
  fill(frames, small_pieces, size);
  return frames;
}

// Dismantles old idle frames until the loose pieces cover the request. A little growth past the
// most ever in use is allowed first: it lets a repeating step find every size idle and whole.
void PageArena::gather(Bytes huge, Bytes small) {
  const Bytes comfortable = std::min(cap_, most_in_use_ + most_in_use_ / 16);
  for (auto next = by_age_.begin(); next != by_age_.end();) {
    const Bytes huge_short = huge_.shortfall(huge);
    const Bytes small_short = small_.shortfall(small);
    if (huge_short + small_short == 0 || held() + huge_short + small_short <= comfortable) return;
    const auto frames = next++;
    const Bytes its_huge = huge_part(frames->size());
    const Bytes its_small = frames->size() - its_huge;
    if ((huge_short > 0 && its_huge > 0) || (small_short > 0 && its_small >= small / 3)) {
      dismantle(remove(frames));
    }
  }
}

Frames PageArena::remove(std::list<Frames>::iterator frames) {
  const auto [first, last] = by_size_.equal_range(frames->size());
  // Callers ask for the newest of a size or for the oldest.
  by_size_.erase(std::prev(last)->second == frames ? std::prev(last) : first);
  idle_ -= frames->size();
  Frames removed = std::move(*frames);
  by_age_.erase(frames);
  return removed;
}

void PageArena::dismantle(Frames frames) {
  const std::byte* tail = frames.span().data + huge_part(frames.size());
  for (const os::Span piece : frames.release()) (piece.data < tail ? huge_ : small_).add(piece);
}

void PageArena::shrink_to(Bytes target) {
  while (true) {
    small_.release(held() - target, os::page_size());
    huge_.release(held() - target, os::kHugePage);
    if (held() <= target || by_age_.empty()) return;
    dismantle(remove(by_age_.begin()));
  }
}

}  // namespace ebbtide
