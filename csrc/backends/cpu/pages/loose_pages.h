#pragma once

#include <map>
#include <vector>

#include "os/os.h"

namespace ebbtide {

// Idle pieces of dismantled frames, of one page size.
//
// Each piece of a block costs an interrupt on every core whenever the block moves, and pieces never
// join again. So they are handed out by best fit, and at most `most_pieces` to a request.
class LoosePages {
 public:
  explicit LoosePages(int most_pieces) : most_pieces_(most_pieces) {}
  LoosePages(const LoosePages&) = delete;
  LoosePages& operator=(const LoosePages&) = delete;
  ~LoosePages() { release(size_, os::page_size()); }

  Bytes size() const { return size_; }
  void add(os::Span piece);
  // How much of `wanted` a `take` would leave unmet.
  Bytes shortfall(Bytes wanted) const;
  // The caller must move or unmap each piece.
  std::vector<os::Span> take(Bytes wanted);
  // Unmaps at least `wanted` bytes if it has them, in multiples of `unit`, smallest pieces first.
  void release(Bytes wanted, Bytes unit) noexcept;

 private:
  using Pieces = std::multimap<Bytes, std::byte*>;
  os::Span cut(Pieces::iterator piece, Bytes wanted);

  const int most_pieces_;
  Pieces pieces_;
  Bytes size_ = 0;
};

}  // namespace ebbtide
