#pragma once

#include <optional>
#include <vector>

#include "os/os.h"

namespace ebbtide {

// Resident anonymous pages at consecutive addresses, unmapped when the object dies. Whole huge
// pages come first and a tail of small pages last, so no size is rounded beyond a small page.
//
// Pages that were moved together stay separate mappings, and before Linux 6.17 one mremap moves
// only one mapping. So the pieces are remembered.
class Frames {
 public:
  Frames() = default;
  Frames(Frames&& other) noexcept { swap(other); }
  Frames& operator=(Frames&& other) noexcept;
  ~Frames();

  // Reserves addresses for `capacity` bytes, which `append` and `append_fresh` then fill.
  explicit Frames(Bytes capacity);
  // Filled with new pages.
  static Frames fresh(Bytes size);
  // Moves the pages of `piece` in. On failure they stay where they are.
  [[nodiscard]] bool try_append(os::Span piece);
  void append_fresh(Bytes size);

  os::Span span() const { return span_; }
  Bytes size() const { return span_.size; }
  Bytes filled() const { return filled_; }

  // Hands the pieces to the caller, who must move or unmap each.
  std::vector<os::Span> release();

  // Moves the pages to new addresses and calls `cover`, which must map something over the old
  // ones: those are then the caller's. On failure the pages are back in place.
  template <typename Cover>
  [[nodiscard]] bool try_vacate(Cover cover) {
    const std::optional<os::Span> target = try_move_away();
    if (!target) return false;
    try {
      cover();
    } catch (...) {
      move_back(*target, span_.size);
      throw;
    }
    span_ = *target;
    return true;
  }

  // Moves the pages over `target`, replacing what is mapped there. On failure nothing has moved.
  [[nodiscard]] bool try_move_over(os::Span target);

  // Pieces in all Frames. The kernel limits a process's mappings.
  static int total_pieces();

 private:
  void swap(Frames& other) noexcept;
  void add_piece(Bytes size);
  std::optional<os::Span> try_move_away();
  void move_back(os::Span from, Bytes size) noexcept;

  os::Span span_;
  Bytes filled_ = 0;
  std::vector<Bytes> pieces_;
};

}  // namespace ebbtide
