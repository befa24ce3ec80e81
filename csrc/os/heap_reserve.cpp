#include "os/heap_reserve.h"

#include <array>
#include <atomic>
#include <cstdlib>
#include <new>
#include <tuple>

#include "os/os.h"

namespace ebbtide::heap_reserve {
namespace {

// Several, because several threads may run out at once. malloc grows by 1 MiB when it is short.
constexpr Bytes kReservePiece = 2 * kMiB;
std::array<std::atomic<std::byte*>, 4> reserve_pieces;
std::atomic<bool> reserve_drawn{false};
std::atomic<std::new_handler> earlier_new_handler;

bool give_a_piece() noexcept {
  for (std::atomic<std::byte*>& piece : reserve_pieces) {
    if (std::byte* data = piece.exchange(nullptr)) {
      // Only now, or a refill in between would clear the mark and miss the gap.
      reserve_drawn = true;
      os::unmap({data, kReservePiece});
      return true;
    }
  }
  return false;
}

void handle_failed_new() {
  if (give_a_piece()) return;
  const std::new_handler next = earlier_new_handler;
  if (next == nullptr) throw std::bad_alloc();
  next();
}

}  // namespace

void install() noexcept {
  reserve_drawn = true;
  std::ignore = refill();
  earlier_new_handler = std::set_new_handler(&handle_failed_new);
}

bool make_room(Bytes size) noexcept {
  while (true) {
    // Volatile, or the compiler takes the call out and assumes that it succeeded.
    void* const volatile block = std::malloc(static_cast<std::size_t>(size));
    const bool found = block != nullptr;
    std::free(block);
    if (found || !give_a_piece()) return found;
  }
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
