#include "backends/cpu/pages/loose_pages.h"

#include <algorithm>

namespace ebbtide {

void LoosePages::add(os::Span piece) {
  pieces_.emplace(piece.size, piece.data);
  size_ += piece.size;
}

Bytes LoosePages::shortfall(Bytes wanted) const {
  auto piece = pieces_.rbegin();
  for (int count = 0; count < most_pieces_ && wanted > 0 && piece != pieces_.rend(); ++count) {
    wanted -= piece++->first;
  }
  return std::max<Bytes>(wanted, 0);
}

std::vector<os::Span> LoosePages::take(Bytes wanted) {
  std::vector<os::Span> taken;
  while (wanted > 0 && !pieces_.empty() && std::ssize(taken) < most_pieces_) {
    const auto fit = pieces_.lower_bound(wanted);
    wanted -= taken.emplace_back(cut(fit != pieces_.end() ? fit : std::prev(fit), wanted)).size;
  }
  return taken;
}

void LoosePages::release(Bytes wanted, Bytes unit) noexcept {
  while (wanted > 0 && !pieces_.empty()) {
    const os::Span piece = cut(pieces_.begin(), round_up(wanted, unit));
    os::unmap(piece);
    wanted -= piece.size;
  }
}

os::Span LoosePages::cut(Pieces::iterator piece, Bytes wanted) {
  auto node = pieces_.extract(piece);
  const os::Span part{node.mapped(), std::min(node.key(), wanted)};
  size_ -= part.size;
  node.key() -= part.size;
  node.mapped() += part.size;
  if (node.key() > 0) pieces_.insert(std::move(node));
  return part;
}

}  // namespace ebbtide
