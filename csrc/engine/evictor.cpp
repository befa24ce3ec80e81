#include "engine/evictor.h"

#include <algorithm>
#include <utility>

#include "base/errors.h"
#include "base/log.h"

namespace ebbtide {
namespace {

// Evictions ahead of need spare what was used, or will be, within this many operators.
constexpr std::int64_t kNearby = 16;
// After such an eviction falls short, the next waits this many: ranking the victims is costly.
constexpr std::int64_t kPause = 8;

constexpr std::size_t kManyStorages = 512;
constexpr Bytes kSlackBesidePlan = 128 * kMiB;

// A rescue usually costs more than waiting this long for the plan that is being made.
constexpr Seconds kPatienceForPlan = 0.5;

bool is_on_steady_link(const CompiledPlan* compiled) {
  return compiled != nullptr && compiled->limits.machine.steady();
}

// One by one, as a plan would move them, they would each take a copy.
bool travels_in_packs(const Storage& storage) { return storage.route.packed; }

}  // namespace

// What must still be evicted, beyond the writes under way, for `size` more bytes to fit.
Bytes Evictor::excess(Bytes size) const {
  return storages_.resident() - storages_.leaving() + size - budget_.limit();
}

Evictor::Room Evictor::try_make_room(Bytes size, std::optional<Seconds> patience) {
  const Seconds deadline = now() + patience.value_or(0);
  storages_.reap();
  if (excess(size) > 0 && tracker_.awaits_plan() && !std::exchange(waited_for_plan_, true)) {
    const Seconds start = now_();
    const Seconds from = timeline_.clock();
    const bool ready = tracker_.take_up_plan(kPatienceForPlan);
    timeline_.add(Activity::kStall, from);
    storages_.count_stall(now_() - start);
    if (ready || is_on_steady_link(tracker_.compiled())) start_evictions(true);
  }
  while (storages_.resident() + size > budget_.limit()) {
    if (excess(size) > 0) {
      Victims candidates = victims();
      if (candidates.total() < excess(size) && storages_.leaving() == 0) return Room::kNone;
      evict(std::move(candidates), size + batch(), Reason::kRescue);
      rescued_ = true;
      if (excess(size) > 0 && storages_.leaving() == 0) return Room::kNone;
    }
    if (storages_.resident() + size <= budget_.limit()) break;
    if (patience && !storages_.await_oldest_write(deadline - now())) return Room::kComing;
    try {
      if (const std::exception_ptr error = storages_.finish_oldest_write()) {
        std::rethrow_exception(error);
      }
    } catch (const NoRoom&) {
      // The tier below was full after all. It refuses at once from now on.
    }
  }
  return Room::kMade;
}

// Ranking the victims visits every storage. Among many, a rescue evicts a share of them, so that
// the work for each eviction does not grow with their number.
Bytes Evictor::batch() const {
  return storages_.count() < kManyStorages ? 0 : std::max<Bytes>(budget_.limit() / 32, 0);
}

bool Evictor::evict_in_pause(const Pause& pause) {
  bool any = false;
  for (const StorageId id : std::exchange(passed_over_, {})) {
    Storage* storage = storages_.find(id);
    if (storage == nullptr || !storage->movable() || storage->awaited > 0 ||
        storage->state != State::kResident || pause.may_fill(storage->bytes) ||
        !try_swap_out(*storage, Reason::kRescue, false)) {
      continue;
    }
    if (const std::exception_ptr error = storages_.finish(*storage)) std::rethrow_exception(error);
    any = true;
  }
  return any;
}

Bytes Evictor::stranded() const {
  Bytes idle = 0;
  for (const Storage& storage : storages_.all()) {
    if (storage.movable() && storage.takes_memory() && !storage.away()) idle += storage.size();
  }
  return idle - victims().total();
}

std::exception_ptr Evictor::shed(Bytes size, Bytes largest) noexcept {
  rescued_ = true;
  std::exception_ptr failure;
  try {
    evict({storages_, tracker_, tier_, -1, largest}, size - excess(0), Reason::kRescue);
  } catch (const std::exception& error) {
    log_debug("could not evict: ", error.what());
    failure = std::current_exception();
  }
  while (storages_.leaving() > 0) {
    try {
      if (const std::exception_ptr error = storages_.finish_oldest_write())
        std::rethrow_exception(error);
    } catch (const NoRoom& error) {
      log_debug("could not evict: ", error.what());
    } catch (const std::exception&) {
      failure = std::current_exception();
    }
  }
  return failure;
}

void Evictor::free_some(Bytes size) noexcept {
  if (storages_.leaving() == 0) return void(shed(size));
  const Bytes left = std::max<Bytes>(storages_.leaving() - size, 0);
  while (storages_.leaving() > left) storages_.finish_oldest_write();
}

void Evictor::push_out(bool drop) {
  for (Storage& storage : storages_.all()) {
    storage.activation = storage.activation || drop;
    if (!drop || !try_evict(storage, true, Reason::kAhead))
      try_evict(storage, false, Reason::kAhead);
  }
  while (storages_.leaving() > 0) storages_.finish_oldest_write();
}

void Evictor::relieve(Bytes room) {
  if (storages_.reap() || excess(room) <= 0) return;
  evict(victims(), room, Reason::kRescue);
}

void Evictor::evict(Victims victims, Bytes size, Reason reason) {
  while (excess(size) > 0) {
    const std::optional<Victims::Victim> victim = victims.next();
    if (!victim) return;
    Storage& storage = *victim->storage;
    const bool last_resort =
        storage.state == State::kArriving || storage.policy == SavePolicy::kKeep;
    if (last_resort && reason != Reason::kRescue) continue;
    storages_.interrupt(storage);
    if (storage.state == State::kSwapped) {
      expect_load(storage);
    } else if (!try_evict(storage, victim->drop, reason)) {
      try_evict(storage, !victim->drop, reason);
    }
  }
}

bool Evictor::try_evict(Storage& storage, bool drop, Reason reason, bool to_disk) {
  if (!storage.movable() || storage.state != State::kResident) return false;
  if (storage.has_external_view()) {
    passed_over_.insert(storage.id());
    return false;
  }
  if (!drop) return try_swap_out(storage, reason, to_disk);
  if (!can_drop(storage)) return false;
  try {
    storages_.drop(storage, reason, [&] { backend_.drop(storage); });
  } catch (const std::system_error& error) {
    log_debug("could not drop: ", error.what());
  } catch (const NoRoom& error) {
    log_debug("not dropped, since its replay could not be checked: ", error.what());
  }
  return storage.state == State::kDropped;
}

bool Evictor::try_swap_out(Storage& storage, Reason reason, bool to_disk) {
  if (storage.route.pool) {
    try {
      swap_out_for_hint(storage, 0, reason);
      return true;
    } catch (const NoRoom&) {
      // The budget comes before the program's choice of pool.
    }
  }
  if (!tier_.make_room(storage, storages_)) return false;
  try {
    storages_.start_out(storage, reason, {.to_disk = to_disk});
  } catch (const NoRoom&) {
    return false;
  } catch (const SpillError&) {
    if (reason == Reason::kRescue) throw;
    return false;
  }
  expect_load(storage);
  return true;
}

void Evictor::swap_out_for_hint(Storage& storage, Bytes pack, Reason reason) {
  if (!storage.route.pool && !tier_.make_room(storage, storages_)) {
    throw NoRoom(std::string("ebbtide: the session's ") + budget_.words().below +
                     " budget has no room for " + format_size(storage.size()) +
                     ". Raise it, or swap less.",
                 storage.size());
  }
  storages_.start_out(storage, reason, {.routed = true, .pack = pack});
  expect_load(storage);
}

void Evictor::prefetch_for_hint(Storage& storage, bool bound) noexcept {
  if (storage.state == State::kLeaving) storages_.interrupt(storage);
  const Bytes needed = storage.size() + tracker_.growth_until(tracker_.position() + 1);
  if (!storage.can_start_load() || (bound && storages_.resident() + needed > budget_.limit()))
    return;
  try {
    storages_.start_in(storage, Reason::kHint);
  } catch (const std::exception& error) {
    log_debug("left to be loaded on demand: ", error.what());
  }
}

bool Evictor::will_load(const Storage& storage) const {
  const auto use = tracker_.next_use(storage.id(), storage.size());
  return tracker_.on_track() && use && use->in_this_step && !travels_in_packs(storage);
}

std::optional<StepTracker::NextUse> Evictor::expect_load(const Storage& storage) {
  if (travels_in_packs(storage)) return std::nullopt;
  const auto use = tracker_.next_use(storage.id(), storage.size());
  if (!use || !(use->in_this_step || use->opens_next_step)) return std::nullopt;
  (use->in_this_step ? loads_ : idle_loads_)
      .insert({use->position, storage.id(), use->load_at, use->planned});
  return use;
}

// The plan has left room until a load is needed. An unplanned one must see to that itself.
Bytes Evictor::room_needed(const Load& load, const Storage& storage) const {
  return storage.size() +
         tracker_.growth_until(load.planned ? tracker_.position() + 1 : load.needed_at);
}

void Evictor::reconsider_loads() {
  loads_.clear();
  idle_loads_.clear();
  if (storages_.swapped() + storages_.leaving() == 0) return;
  const bool follows_plan = tracker_.on_track() && is_on_steady_link(tracker_.compiled());
  for (const Storage& storage : storages_.all()) {
    if (!storage.away()) continue;
    const auto use = expect_load(storage);
    // An earlier plan has left it away, and this one has room for it all along.
    if (follows_plan && use && use->in_this_step && !use->planned &&
        storage.policy != SavePolicy::kSwap) {
      idle_loads_.insert({use->position, storage.id(), 0, true});
    }
  }
}

void Evictor::follow_plan(Seconds patience) { start_evictions(tracker_.take_up_plan(patience)); }

void Evictor::start_evictions(bool overdue) {
  if (overdue) {
    reconsider_loads();
    if (const CompiledPlan* compiled = tracker_.compiled()) tier_.expect(compiled->host_wanted);
  }
  // A sketch for this step's size comes soon. Its replays may need what the plan at hand drops, and
  // a drop loses nothing by waiting.
  const bool drops_wait =
      tracker_.awaits_plan() && !waited_for_plan_ && is_on_steady_link(tracker_.compiled());
  for (const auto& [id, drop, to_disk, lasts] : tracker_.due_out(overdue)) {
    Storage* storage = storages_.find(id);
    if (storage == nullptr || travels_in_packs(*storage) || (drop && drops_wait)) continue;
    timeline_.intend(id, drop, to_disk, lasts);
    if (drop || !would_pin_in_vain(*storage)) try_evict(*storage, drop, Reason::kPlan, to_disk);
  }
}

// A plan that has just taken over finds the last one's copies still on the host. It needs no more
// than is pinned once those are gone, and until then they make up for the swaps that it leaves out.
bool Evictor::would_pin_in_vain(const Storage& storage) {
  const CompiledPlan& compiled = *tracker_.compiled();
  if (tracker_.loop_length() > 0 ||
      compiled.limits.machine.pin_speed > compiled.limits.machine.write_speed ||
      compiled.prediction.host_peak > compiled.limits.pinned || storage.block->has_clean_copy()) {
    return false;
  }
  const Tier::Capacity capacity = tier_.capacity();
  if (storage.size() <= capacity.pinned_free) return false;
  tier_.expect(capacity.pinned + storage.size());
  return true;
}

// They wait for an idle link, so that they hold up no load of the plan's.
void Evictor::start_idle_loads() {
  constexpr Bytes kMostAtOnce = 128 * kMiB;
  if (storages_.any_arriving()) return;
  const OpIndex here = tracker_.position();
  for (Bytes started = 0; !idle_loads_.empty() && started < kMostAtOnce;
       idle_loads_.erase(idle_loads_.begin())) {
    const Load load = *idle_loads_.begin();
    Storage* storage = storages_.find(load.storage);
    if (storage == nullptr || !storage->away() || load.needed_at < here) continue;
    const Bytes needed = room_needed(load, *storage);
    if (load.start_at > here || storages_.resident() + needed > budget_.limit()) return;
    started += storage->size();
    if (storage->state == State::kLeaving) storages_.interrupt(*storage);
    if (storage->state == State::kSwapped && !try_load(load, *storage)) return;
  }
}

// Loads start in the order of need, so one that no plan foresaw must not hold up the plan's next.
bool Evictor::is_due(const Load& first, OpIndex here) const {
  if (first.start_at <= here) return true;
  if (first.planned || !tracker_.on_track() || !is_on_steady_link(tracker_.compiled()))
    return false;
  const auto planned = std::ranges::find_if(loads_, &Load::planned);
  return planned != loads_.end() && planned->start_at <= here;
}

void Evictor::look_ahead() {
  storages_.reap();
  const OpIndex here = tracker_.position();
  for (; !loads_.empty(); loads_.erase(loads_.begin())) {
    const Load load = *loads_.begin();
    Storage* storage = storages_.find(load.storage);
    if (storage == nullptr || !storage->away() || load.needed_at < here) continue;
    if (!is_due(load, here) || !try_load(load, *storage)) break;
  }
  start_idle_loads();
  if (!rescued_ || (tracker_.on_track() && tracker_.compiled() != nullptr)) return;
  // A plan for a similar step keeps most of the room free by itself.
  const Bytes most = tracker_.compiled() != nullptr ? kSlackBesidePlan : kUnlimited;
  const Bytes slack = std::min(tier_.capacity().slack(budget_.limit()), most);
  if (slack == 0) return;
  // Evicting in batches keeps the ranking of victims off most operators.
  if (excess(slack / 2) > 0) evict_ahead(slack, kNearby);
}

void Evictor::evict_ahead(Bytes size, std::int64_t nearest) {
  if (storages_.clock() < quiet_until_) return;
  // Until its plan comes, a loop would give up the weights that the plan keeps.
  if (tracker_.loop_length() > 0 && tracker_.awaits_plan()) return;
  // A loop is bound by its loads, so no weight should leave before this pass has read it.
  evict(victims(std::max<std::int64_t>(nearest, tracker_.loop_length() / 4 * 3)), size,
        Reason::kAhead);
  if (excess(size) > 0) quiet_until_ = storages_.clock() + kPause;
}

bool Evictor::try_load(const Load& load, Storage& storage) {
  if (storage.has_external_view()) return true;  // the operator that needs it loads it, in a pause
  if (storage.state == State::kLeaving) return false;
  const Bytes needed = room_needed(load, storage);
  if (storages_.resident() + needed <= budget_.limit()) {
    if (!tier_.has_place_for(storage)) return false;
    try {
      storages_.start_in(storage, load.planned ? Reason::kPlan : Reason::kAhead);
    } catch (const NoRoom& error) {
      log_debug("left to be loaded on demand: ", error.what());
    }
    return true;
  }
  if (excess(needed) > 0) evict_ahead(needed, load.needed_at - tracker_.position() + kNearby);
  return false;
}

}  // namespace ebbtide
