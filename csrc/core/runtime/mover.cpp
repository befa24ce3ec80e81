#include "runtime/mover.h"

#include <algorithm>
#include <utility>

#include "base/errors.h"
#include "runtime/log.h"

namespace ebbtide {
namespace {

// Evictions ahead of need spare what was used, or will be, within this many operators.
constexpr std::int64_t kNearby = 16;
// After such an eviction falls short, the next waits this many: ranking the victims is costly.
constexpr std::int64_t kPause = 8;

constexpr std::size_t kManyStorages = 512;

// A rescue usually costs more than waiting this long for the plan that is being made.
constexpr Seconds kPatienceForPlan = 0.5;

// One by one, as a plan would move them, they would each take a copy.
bool travels_in_packs(const Storage& storage) { return storage.route.packed; }

}  // namespace

// What must still be evicted, beyond the writes under way, for `size` more bytes to fit.
Bytes Mover::excess(Bytes size) const {
  return residency_.resident() - residency_.leaving() + size - budget_.limit();
}

Mover::Room Mover::try_make_room(Bytes size, std::optional<Seconds> patience) {
  const Seconds deadline = now() + patience.value_or(0);
  residency_.reap();
  if (excess(size) > 0 && schedule_.awaits_plan() && !std::exchange(waited_for_plan_, true)) {
    const Seconds start = now();
    const Seconds from = journal_.clock();
    const bool ready = schedule_.take_up_plan(kPatienceForPlan);
    journal_.add(Activity::kStall, from);
    residency_.count_stall(now() - start);
    if (ready) start_evictions(true);
  }
  while (residency_.resident() + size > budget_.limit()) {
    if (excess(size) > 0) {
      Victims candidates = victims();
      if (candidates.total() < excess(size) && residency_.leaving() == 0) return Room::kNone;
      evict(std::move(candidates), size + batch(), Reason::kRescue);
      rescued_ = true;
      if (excess(size) > 0 && residency_.leaving() == 0) return Room::kNone;
    }
    if (residency_.resident() + size <= budget_.limit()) break;
    if (patience && !residency_.await_oldest_write(deadline - now())) return Room::kComing;
    if (const std::exception_ptr error = residency_.finish_oldest_write()) {
      std::rethrow_exception(error);
    }
  }
  return Room::kMade;
}

// Ranking the victims visits every storage. Among many, a rescue evicts a share of them, so that
// the work for each eviction does not grow with their number.
Bytes Mover::batch() const {
  return residency_.count() < kManyStorages ? 0 : std::max<Bytes>(budget_.limit() / 32, 0);
}

bool Mover::evict_lent(const Pause& pause) {
  bool any = false;
  for (const StorageId id : std::exchange(passed_over_, {})) {
    Storage* storage = residency_.find(id);
    if (storage == nullptr || !storage->movable() || storage->awaited > 0 ||
        storage->state != State::kResident || pause.may_fill(storage->bytes) ||
        !try_swap_out(*storage, Reason::kRescue, false)) {
      continue;
    }
    if (const std::exception_ptr error = residency_.finish(*storage)) std::rethrow_exception(error);
    any = true;
  }
  return any;
}

Bytes Mover::stranded() const {
  Bytes idle = 0;
  for (const Storage& storage : residency_.all()) {
    if (storage.movable() && storage.takes_memory() && !storage.away()) idle += storage.size();
  }
  return idle - victims().total();
}

std::exception_ptr Mover::shed(Bytes size) noexcept {
  std::exception_ptr failure;
  try {
    evict(victims(), size - excess(0), Reason::kRescue);
  } catch (const std::exception& error) {
    log_debug("could not evict: ", error.what());
    failure = std::current_exception();
  }
  while (residency_.leaving() > 0) residency_.finish_oldest_write();
  return failure;
}

void Mover::push_out(bool drop) {
  for (Storage& storage : residency_.all()) {
    storage.activation = storage.activation || drop;
    if (!drop || !try_evict(storage, true, Reason::kAhead))
      try_evict(storage, false, Reason::kAhead);
  }
  while (residency_.leaving() > 0) residency_.finish_oldest_write();
}

void Mover::relieve(Bytes room) {
  if (residency_.reap() || excess(room) <= 0) return;
  evict(victims(), room, Reason::kRescue);
}

void Mover::evict(Victims victims, Bytes size, Reason reason) {
  while (excess(size) > 0) {
    const std::optional<Victims::Victim> victim = victims.next();
    if (!victim) return;
    Storage& storage = *victim->storage;
    const bool last_resort = storage.state == State::kArriving || storage.wish == Wish::kKeep;
    if (last_resort && reason != Reason::kRescue) continue;
    residency_.interrupt(storage);
    if (storage.state == State::kSwapped) {
      expect_load(storage);
    } else if (!try_evict(storage, victim->drop, reason)) {
      try_evict(storage, !victim->drop, reason);
    }
  }
}

bool Mover::try_evict(Storage& storage, bool drop, Reason reason, bool far) {
  if (!storage.movable() || storage.state != State::kResident) return false;
  if (storage.lent()) {
    passed_over_.insert(storage.id());
    return false;
  }
  if (!drop) return try_swap_out(storage, reason, far);
  if (!can_drop(storage)) return false;
  try {
    residency_.drop(storage, reason);
  } catch (const std::system_error& error) {
    log_debug("could not drop: ", error.what());
  } catch (const NoRoom& error) {
    log_debug("not dropped, since its replay could not be checked: ", error.what());
  }
  return storage.state == State::kDropped;
}

bool Mover::try_swap_out(Storage& storage, Reason reason, bool far) {
  if (storage.route.pool) {
    try {
      send(storage, 0, reason);
      return true;
    } catch (const NoRoom&) {
      // The budget comes before the program's choice of pool.
    }
  }
  if (!tier_.make_room(storage, residency_)) return false;
  try {
    residency_.start_out(storage, reason, far);
  } catch (const NoRoom&) {
    return false;
  } catch (const SpillError&) {
    if (reason == Reason::kRescue) throw;
    return false;
  }
  expect_load(storage);
  return true;
}

void Mover::send(Storage& storage, Bytes pack, Reason reason) {
  if (!storage.route.pool && !tier_.make_room(storage, residency_)) {
    throw NoRoom(std::string("ebbtide: the session's ") + budget_.words().below +
                     " budget has no room for " + format_size(storage.size()) +
                     ". Raise it, or swap less.",
                 storage.size());
  }
  residency_.start_out_by_route(storage, reason, pack);
  expect_load(storage);
}

void Mover::fetch(Storage& storage, bool bound) noexcept {
  if (storage.state == State::kLeaving) residency_.interrupt(storage);
  const Bytes needed = storage.size() + schedule_.growth_until(schedule_.position() + 1);
  if (!storage.must_load() || (bound && residency_.resident() + needed > budget_.limit())) return;
  if (storage.lent()) return;
  try {
    residency_.start_in(storage, Reason::kOrder);
  } catch (const std::exception& error) {
    log_debug("left to be loaded on demand: ", error.what());
  }
}

bool Mover::will_load(const Storage& storage) const {
  const auto use = schedule_.next_use(storage.id(), storage.size());
  return schedule_.on_track() && use && use->in_this_step && !travels_in_packs(storage);
}

void Mover::expect_load(const Storage& storage) {
  if (travels_in_packs(storage)) return;
  const auto use = schedule_.next_use(storage.id(), storage.size());
  if (!use || !use->in_this_step) return;
  loads_.insert({use->position, storage.id(), use->load_at, use->planned});
}

void Mover::reconsider_loads() {
  loads_.clear();
  if (residency_.swapped() + residency_.leaving() == 0) return;
  for (const Storage& storage : residency_.all()) {
    if (storage.away()) expect_load(storage);
  }
}

void Mover::follow_plan(Seconds patience) { start_evictions(schedule_.take_up_plan(patience)); }

void Mover::start_evictions(bool overdue) {
  if (overdue) reconsider_loads();
  for (const auto& [id, drop, far, lasts] : schedule_.due_out(overdue)) {
    Storage* storage = residency_.find(id);
    if (storage == nullptr || travels_in_packs(*storage)) continue;
    journal_.intend(id, drop, far, lasts);
    try_evict(*storage, drop, Reason::kPlan, far);
  }
}

void Mover::look_ahead() {
  residency_.reap();
  const OpIndex here = schedule_.position();
  for (; !loads_.empty(); loads_.erase(loads_.begin())) {
    const Load load = *loads_.begin();
    Storage* storage = residency_.find(load.storage);
    if (storage == nullptr || !storage->away() || load.needed_at < here) continue;
    if (load.start_at > here || !try_load(load, *storage)) break;
  }
  // A drop takes no time, so only writes need a head start.
  if (!rescued_ || schedule_.on_track() || tier_.cap() == 0) return;
  const Bytes slack = std::min(budget_.limit() / 8, 128 * kMiB);
  // Evicting in batches keeps the ranking of victims off most operators.
  if (excess(slack / 2) > 0) evict_ahead(slack, kNearby);
}

void Mover::evict_ahead(Bytes size, std::int64_t nearest) {
  if (residency_.clock() < quiet_until_) return;
  evict(victims(nearest), size, Reason::kAhead);
  if (excess(size) > 0) quiet_until_ = residency_.clock() + kPause;
}

bool Mover::try_load(const Load& load, Storage& storage) {
  if (storage.lent()) return true;  // the operator that needs it loads it, in a pause
  if (storage.state == State::kLeaving) return false;
  // The plan has left room until the load is needed. An unplanned one must see to that itself.
  const OpIndex here = schedule_.position();
  const Bytes needed =
      storage.size() + schedule_.growth_until(load.planned ? here + 1 : load.needed_at);
  if (residency_.resident() + needed <= budget_.limit()) {
    try {
      residency_.start_in(storage, load.planned ? Reason::kPlan : Reason::kAhead);
    } catch (const NoRoom& error) {
      log_debug("left to be loaded on demand: ", error.what());
    }
    return true;
  }
  if (excess(needed) > 0) evict_ahead(needed, load.needed_at - here + kNearby);
  return false;
}

}  // namespace ebbtide
