#include "memory/heap_reserve.h"

#include <array>
#include <atomic>
#include <new>
#include <tuple>

#include "memory/os.h"

namespace ebbtide::heap_reserve {
namespace {

// Several, because several threads may run out at once. malloc grows by 1 MiB when it is short.
constexpr Bytes kReservePiece = 2 * kMiB;
std::array<std::atomic<std::byte*>, 4> reserve_pieces;
std::atomic<bool> reserve_drawn{false};
std::atomic<std::new_handler> earlier_new_handler;

void give_a_piece() {
  for (std::atomic<std::byte*>& piece : reserve_pieces) {
    if (std::byte* data = piece.exchange(nullptr)) {
      // Only now, or a refill in between would clear the mark and miss the gap.
      reserve_drawn = true;
      return os::unmap({data, kReservePiece});
    }
  }
  const std::new_handler next = earlier_new_handler;
  if (next == nullptr) throw std::bad_alloc();
  next();
}

}  // namespace

void install() noexcept {
  reserve_drawn = true;
  std::ignore = refill();
  earlier_new_handler = std::set_new_handler(&give_a_piece);
}

bool refill() noexcept {
  if (!reserve_drawn.load(std::memory_order_relaxed) || !reserve_drawn.exchange(false)) return true;
  for (std::atomic<std::byte*>& piece : reserve_pieces) {
    if (piece != nullptr) continue;
    const os::Span fresh = os::try_map_anonymous(kReservePiece);
    if (fresh.data == nullptr) {
      reserve_drawn = true;
      return false;
    }
    std::byte* none = nullptr;
    if (!piece.compare_exchange_strong(none, fresh.data)) os::unmap(fresh);
  }
  return true;
}

}  // namespace ebbtide::heap_reserve
