#include "memory/page_arena.h"

#include <algorithm>

namespace ebbtide {
namespace {

// Below this, a piece costs more to move, and to keep as a mapping, than to fault in.
constexpr Bytes kSmallestPiece = 32 * kKiB;

Bytes huge_part(Bytes size) { return round_down(size, os::kHugePage); }

}  // namespace

Frames PageArena::take(Bytes size) {
  const std::lock_guard lock(mutex_);
  const auto [first, last] = by_size_.equal_range(size);
  // The newest is the likeliest to be in the processor's caches.
  Frames frames = first != last ? remove(std::prev(last)->second) : assemble(size);
  in_use_ += size;
  most_in_use_ = std::max(most_in_use_, in_use_);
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

Bytes PageArena::in_use() const {
  const std::lock_guard lock(mutex_);
  return in_use_;
}

Frames PageArena::assemble(Bytes size) {
  const Bytes huge = huge_part(size);
  const Bytes small = size - huge;
  const bool may_add_mappings = Frames::total_pieces() < os::max_mappings() / 4;
  if (may_add_mappings) gather(huge, small);
  const Bytes reused_huge = may_add_mappings ? std::min(huge, huge_.size) : 0;
  const Bytes reused_small = may_add_mappings ? std::min(small, small_.size) : 0;
  shrink_to(cap_ - (size - reused_huge - reused_small), reused_huge, reused_small);

  Frames frames(size);
  fill(frames, huge_, reused_huge);
  frames.append_fresh(huge - frames.filled());
  fill(frames, small_, reused_small);
  frames.append_fresh(size - frames.filled());
  return frames;
}

// Dismantles old idle frames until the loose pieces cover the request. A little growth past the
// most ever in use is allowed first: it lets a repeating step find every size idle and whole.
void PageArena::gather(Bytes huge, Bytes small) {
  const Bytes comfortable = std::min(cap_, most_in_use_ + most_in_use_ / 16);
  for (auto next = by_age_.begin(); next != by_age_.end();) {
    const Bytes huge_short = std::max<Bytes>(huge - huge_.size, 0);
    const Bytes small_short = std::max<Bytes>(small - small_.size, 0);
    if (huge_short + small_short == 0 || held() + huge_short + small_short <= comfortable) return;
    const auto frames = next++;
    const Bytes size = frames->size();
    if ((huge_short > 0 && huge_part(size) > 0) || (small_short > 0 && huge_part(size) < size)) {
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
  for (const os::Span piece : frames.release()) {
    Loose& loose = piece.data < tail ? huge_ : small_;
    loose.pieces.push_back(piece);
    loose.size += piece.size;
  }
}

void PageArena::fill(Frames& frames, Loose& from, Bytes size) {
  while (size > 0 && !from.pieces.empty()) {
    const os::Span piece = from.pieces.back();
    const Bytes wanted = std::min(size, piece.size);
    const bool moved = wanted >= kSmallestPiece && frames.try_append(piece.part(0, wanted));
    if (!moved) os::unmap(piece.part(0, wanted));
    from.pieces.pop_back();
    if (wanted < piece.size) from.pieces.push_back(piece.part(wanted, piece.size - wanted));
    from.size -= wanted;
    size -= wanted;
  }
}

void PageArena::shrink_to(Bytes target, Bytes keep_huge, Bytes keep_small) {
  const auto shrink = [&](Loose& loose, Bytes keep, Bytes unit) {
    while (held() > target && loose.size > keep) {
      os::Span& piece = loose.pieces.back();
      const Bytes size = std::min({piece.size, loose.size - keep, round_up(held() - target, unit)});
      piece.size -= size;
      loose.size -= size;
      os::unmap(piece.part(piece.size, size));
      if (piece.size == 0) loose.pieces.pop_back();
    }
  };
  while (true) {
    // Huge pages go first: they are far cheaper to fault in again.
    shrink(huge_, keep_huge, os::kHugePage);
    shrink(small_, keep_small, kSmallestPiece);
    if (held() <= target || by_age_.empty()) return;
    dismantle(remove(by_age_.begin()));
  }
}

}  // namespace ebbtide
