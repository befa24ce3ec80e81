#include "os/frames.h"

#include <atomic>
#include <thread>

namespace ebbtide {
namespace {

std::atomic<int> piece_count{0};

// For a move that finishes or undoes others. It needs no more mappings than they did, so a
// failure is a passing shortage in the kernel, and giving up would lose data.
void insist_on_move(os::Span from, std::byte* to) {
  while (!os::try_move(from, to, os::Source::kRelease)) {
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
}

}  // namespace

Frames::Frames(Bytes capacity) : span_(os::reserve(capacity)) {}

Frames Frames::fresh(Bytes size) {
  Frames frames(size);
  frames.append_fresh(size);
  return frames;
}

Frames& Frames::operator=(Frames&& other) noexcept {
  Frames(std::move(other)).swap(*this);
  return *this;
}

Frames::~Frames() {
  os::unmap(span_);
  piece_count -= static_cast<int>(pieces_.size());
}

void Frames::swap(Frames& other) noexcept {
  std::swap(span_, other.span_);
  std::swap(filled_, other.filled_);
  pieces_.swap(other.pieces_);
}

int Frames::total_pieces() { return piece_count; }

void Frames::add_piece(Bytes size) {
  pieces_.push_back(size);
  filled_ += size;
  ++piece_count;
}

bool Frames::try_append(os::Span piece) {
  if (!os::try_move(piece, span_.data + filled_, os::Source::kRelease)) return false;
  add_piece(piece.size);
  return true;
}

void Frames::append_fresh(Bytes size) {
  if (size == 0) return;
  const os::Span piece = span_.part(filled_, size);
  os::map_anonymous(piece);
  os::prefer_huge_pages(piece);
  os::populate(piece);
  add_piece(size);
}

std::vector<os::Span> Frames::release() {
  std::vector<os::Span> spans;
  Bytes offset = 0;
  for (const Bytes size : pieces_) {
    spans.push_back(span_.part(offset, size));
    offset += size;
  }
  span_ = span_.part(filled_, span_.size - filled_);
  *this = Frames();
  return spans;
}

std::optional<os::Span> Frames::try_move_away() {
  const os::Span target = os::reserve(span_.size);
  Bytes moved = 0;
  for (const Bytes size : pieces_) {
    if (!os::try_move(span_.part(moved, size), target.data + moved, os::Source::kLeaveReserved)) {
      move_back(target, moved);
      return std::nullopt;
    }
    moved += size;
  }
  return target;
}

void Frames::move_back(os::Span from, Bytes size) noexcept {
  Bytes moved = 0;
  for (auto piece = pieces_.begin(); moved < size; moved += *piece++) {
    insist_on_move(from.part(moved, *piece), span_.data + moved);
  }
  os::unmap(from.part(size, from.size - size));
}

bool Frames::try_move_over(os::Span target) {
  Bytes moved = 0;
  for (const Bytes size : pieces_) {
    if (moved > 0) {
      insist_on_move(span_.part(moved, size), target.data + moved);
    } else if (!os::try_move(span_.part(0, size), target.data, os::Source::kRelease)) {
      return false;
    }
    moved += size;
  }
  span_ = target;
  return true;
}

}  // namespace ebbtide
