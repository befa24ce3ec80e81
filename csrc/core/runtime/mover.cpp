#include "runtime/mover.h"

#include <algorithm>

#include "runtime/log.h"

namespace ebbtide {
namespace {

// Evictions ahead of need spare what was used, or will be, within this many operators.
constexpr std::int64_t kNearby = 16;

}  // namespace

// What must still be evicted, beyond the writes under way, for `size` more bytes to fit.
Bytes Mover::excess(Bytes size) const {
  return residency_.resident() - residency_.leaving() + size - budget_.limit();
}

bool Mover::make_room(Bytes size) {
  residency_.reap();
  while (residency_.resident() + size > budget_.limit()) {
    if (excess(size) > 0) {
      const std::vector<Victim> candidates = victims();
      Bytes movable = 0;
      for (const Victim& victim : candidates) movable += victim.storage->size();
      if (movable < excess(size)) return false;
      evict(candidates, size, Reason::kRescue);
      rescued_ = true;
    }
    if (residency_.leaving() == 0) continue;
    if (const std::exception_ptr error = residency_.finish_oldest_write()) {
      std::rethrow_exception(error);
    }
  }
  return true;
}

void Mover::evict_all() noexcept {
  try {
    evict(victims(), std::max<Bytes>(budget_.limit(), 0), Reason::kRescue);
  } catch (const std::exception& error) {
    log_debug("could not evict: ", error.what());
  }
  while (residency_.leaving() > 0) residency_.finish_oldest_write();
}

void Mover::relieve(Bytes room) {
  if (residency_.reap() || excess(room) <= 0) return;
  std::vector<Victim> candidates = victims();
  // The program is running its own code, which may be handing a lent buffer to the kernel.
  std::erase_if(candidates, [](const Victim& victim) { return victim.storage->lent(); });
  evict(candidates, room, Reason::kRescue);
}

// Farthest next use first. With no trace to go by, a storage is taken to stay idle for as long as
// it has been, which suits a backward pass: it returns to the oldest activations last.
std::vector<Mover::Victim> Mover::victims() const {
  std::vector<Victim> found;
  for (Storage& storage : residency_.all()) {
    if (!storage.movable() || storage.state == State::kSwapped ||
        storage.state == State::kLeaving) {
      continue;
    }
    const auto use = schedule_.next_use(storage.id(), storage.size());
    found.push_back({&storage, use ? use->distance : residency_.clock() - storage.last_use});
  }
  std::ranges::sort(found, [](const Victim& a, const Victim& b) {
    return std::pair(b.distance, a.storage->id()) < std::pair(a.distance, b.storage->id());
  });
  return found;
}

void Mover::evict(const std::vector<Victim>& victims, Bytes size, Reason reason,
                  std::int64_t nearest) {
  for (const auto& [storage, distance] : victims) {
    if (excess(size) <= 0 || distance <= nearest) return;
    if (storage->state == State::kArriving && reason != Reason::kRescue) continue;
    residency_.interrupt(*storage);
    if (storage->state == State::kResident) residency_.start_out(*storage, reason);
    expect_load(*storage);
  }
}

void Mover::expect_load(const Storage& storage) {
  const auto use = schedule_.next_use(storage.id(), storage.size());
  if (!use || !use->in_this_step) return;
  loads_.insert({use->position, storage.id(), use->load_at, use->planned});
}

void Mover::reconsider_loads() {
  loads_.clear();
  if (residency_.swapped() + residency_.leaving() == 0) return;
  for (const Storage& storage : residency_.all()) {
    if (storage.state == State::kSwapped || storage.state == State::kLeaving) expect_load(storage);
  }
}

void Mover::start_planned_evictions() {
  for (const StorageId id : schedule_.due_out()) {
    Storage* storage = residency_.find(id);
    if (storage == nullptr || !storage->movable() || storage->state != State::kResident) continue;
    residency_.start_out(*storage, Reason::kPlan);
    expect_load(*storage);
  }
}

void Mover::look_ahead() {
  residency_.reap();
  const OpIndex here = schedule_.position();
  for (; !loads_.empty(); loads_.erase(loads_.begin())) {
    const Load load = *loads_.begin();
    Storage* storage = residency_.find(load.storage);
    const bool away = storage != nullptr &&
                      (storage->state == State::kSwapped || storage->state == State::kLeaving);
    if (!away || load.needed_at < here) continue;
    if (load.start_at > here || !try_load(load, *storage)) break;
  }
  if (!rescued_ || schedule_.on_track()) return;
  const Bytes slack = std::min(budget_.limit() / 8, 128 * kMiB);
  // Evicting in batches keeps the ranking of victims off most operators.
  if (excess(slack / 2) > 0) evict(victims(), slack, Reason::kAhead, kNearby);
}

bool Mover::try_load(const Load& load, Storage& storage) {
  if (storage.state == State::kLeaving) return false;
  // The plan has left room until the load is needed. An unplanned one must see to that itself.
  const OpIndex here = schedule_.position();
  const Bytes needed =
      storage.size() + schedule_.growth_until(load.planned ? here + 1 : load.needed_at);
  if (residency_.resident() + needed <= budget_.limit()) {
    residency_.start_in(storage, load.planned ? Reason::kPlan : Reason::kAhead);
    return true;
  }
  if (excess(needed) > 0) {
    evict(victims(), needed, Reason::kAhead, load.needed_at - here + kNearby);
  }
  return false;
}

}  // namespace ebbtide
