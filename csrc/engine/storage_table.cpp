#include "engine/storage_table.h"

#include <algorithm>
#include <stdexcept>

#include "base/abandoning.h"
#include "base/errors.h"
#include "base/log.h"

namespace ebbtide {
namespace {

bool allowed(State from, State to) {
  const auto moving = [](State state) {
    return state == State::kLeaving || state == State::kArriving;
  };
  if (from == State::kDropped || to == State::kDropped) {
    return from == State::kResident || to == State::kResident;
  }
  if (moving(from)) return !moving(to);
  return to == (from == State::kResident ? State::kLeaving : State::kArriving);
}

void log_move(const char* move, const Storage& storage, const char* why) {
  if (!debug_logging()) return;
  log_debug(move, " storage ", static_cast<std::uint64_t>(storage.id()), " (",
            format_size(storage.size()), "): ", why);
}

const char* describe(Reason reason) {
  switch (reason) {
    case Reason::kPlan:
      return "planned";
    case Reason::kAhead:
      return "unplanned, ahead of need";
    case Reason::kRescue:
      return "rescue";
    case Reason::kDemand:
      return "on demand";
    case Reason::kHint:
      return "by a manual control";
  }
  return "";
}

}  // namespace

Storage& StorageTable::add(Block& block, Bytes size, os::Span bytes, State state,
                           std::int64_t born) {
  Storage& storage = list_.emplace_back();
  by_address_[bytes.data] = std::prev(list_.end());
  storage.facts = {.id = StorageId{++last_id_}, .size = size, .born = born};
  storage.bytes = bytes;
  storage.block = &block;
  storage.state = state;
  storage.last_use = clock_;
  by_id_[storage.id()] = &storage;
  sums_.add(storage, 1);
  return storage;
}

void StorageTable::remove(Storage& storage) {
  interrupt(storage);
  sums_.add(storage, -1);
  by_id_.erase(storage.id());
  list_.erase(by_address_.extract(storage.bytes.data).mapped());
}

Storage* StorageTable::find(StorageId id) const {
  const auto entry = by_id_.find(id);
  return entry == by_id_.end() ? nullptr : entry->second;
}

Storage* StorageTable::find(const std::byte* address) {
  const auto after = by_address_.upper_bound(address);
  if (after == by_address_.begin()) return nullptr;
  Storage& storage = *std::prev(after)->second;
  return address == storage.bytes.data || (storage.addressable && address < storage.bytes.end())
             ? &storage
             : nullptr;
}

bool StorageTable::overlaps(os::Span bytes) {
  const auto next = by_address_.lower_bound(bytes.data);
  return find(bytes.data) != nullptr || (next != by_address_.end() && next->first < bytes.end());
}

void StorageTable::set_unmovable(Storage& storage, UnmovableReason unmovable) {
  sums_.add(storage, -1);
  storage.unmovable = unmovable;
  sums_.add(storage, 1);
}

void StorageTable::set_untouched(Storage& storage) {
  sums_.add(storage, -1);
  storage.untouched = true;
  sums_.add(storage, 1);
}

void StorageTable::note_in_place(Storage& storage) {
  sums_.add(storage, -1);
  storage.facts.size = 0;
  storage.unmovable = UnmovableReason::kInPlace;
  transition(storage, State::kArriving);
  transition(storage, State::kResident);
}

void StorageTable::expose(Storage& storage) {
  interrupt(storage);
  storage.block->expose();
  sums_.add(storage, -1);
  storage.address_taken = true;
  sums_.add(storage, 1);
}

void StorageTable::connect(Tier& tier, Counters& counters, StepTimeline& timeline, Clock clock) {
  tier_ = &tier;
  counters_ = &counters;
  timeline_ = &timeline;
  now_ = clock;
}

void StorageTable::start_out(Storage& storage, Reason reason, Tier::Destination destination) {
  storage.transfer = tier_->swap_out(storage, destination);
  transition(storage, State::kLeaving);
  leaving_.push_back(&storage);
  if (reason == Reason::kRescue) ++counters_->rescues;
  note_request(storage, Activity::kSwapOut, reason);
  log_move("swap out", storage, describe(reason));
}

void StorageTable::note_request(Storage& storage, Activity activity, Reason reason) {
  storage.reason = reason;
  storage.asked = timeline_->clock();
  std::ignore = timeline_->announce(activity, storage.size());
}

void StorageTable::note_done(const Storage& storage, Activity activity, Interval time) {
  // An unchanged storage leaves a device with no copy, and so at no known time.
  time = {std::max(time.start, storage.asked), std::max(time.end, storage.asked)};
  timeline_->add({activity, storage.reason, storage.id(), storage.size(), storage.asked, time});
}

void StorageTable::start_in(Storage& storage, Reason reason) {
  const bool urgent = reason == Reason::kDemand;
  storage.transfer =
      tier_->swap_in(storage, urgent ? WorkQueue::Urgency::kUrgent : WorkQueue::Urgency::kInOrder);
  transition(storage, State::kArriving);
  arriving_.push_back(&storage);
  if (urgent) ++counters_->demand_loads;
  note_request(storage, Activity::kSwapIn, reason);
  log_move("swap in", storage, describe(reason));
}

void StorageTable::drop(Storage& storage, Reason reason, const std::function<void()>& free_bytes) {
  const Seconds start = now_();
  free_bytes();
  transition(storage, State::kDropped);
  counters_->dropped_bytes += storage.size();
  counters_->replay_seconds += now_() - start;
  if (reason == Reason::kRescue) ++counters_->rescues;
  note_request(storage, Activity::kDrop, reason);
  note_done(storage, Activity::kDrop, {});
  log_move("drop", storage, describe(reason));
}

void StorageTable::note_rebuilt(Storage& storage) {
  transition(storage, State::kResident);
  storage.last_use = clock_;
  if (std::exchange(storage.deferred, false))
    return log_move("build", storage, "it is needed whole");
  counters_->recomputed_bytes += storage.size();
  note_request(storage, Activity::kRebuild, Reason::kDemand);
  note_done(storage, Activity::kRebuild, {});
  log_move("rebuild", storage, "it is needed");
}

void StorageTable::count_streamed(Bytes size) {
  counters_->swapped_in_bytes += size;
  counters_->stall_seconds += tier_->take_stall();
}

void StorageTable::note_moved(Storage& storage) {
  if (storage.owner) storage.owner->set_resident(true);
  counters_->compacted_bytes += storage.size();
  log_move("move aside", storage, "a larger block needs its place");
}

void StorageTable::load_with(Storage& storage, const std::function<void()>& load) {
  transition(storage, State::kArriving);
  try {
    load();
    transition(storage, State::kResident);
  } catch (const std::runtime_error& cause) {
    log_move("could not move", storage, cause.what());
    transition(storage, State::kSwapped);
  }
}

std::exception_ptr StorageTable::finish(Storage& storage) {
  return storage.transfer ? settle(storage, false) : nullptr;
}

std::exception_ptr StorageTable::interrupt(Storage& storage) {
  if (!storage.transfer) return nullptr;
  storage.transfer->abandon();
  return settle(storage, storage.transfer->cancel());
}

void StorageTable::interrupt_all() {
  for (std::deque<Storage*>* queue : {&leaving_, &arriving_}) {
    while (!queue->empty()) interrupt(*queue->back());
  }
}

bool StorageTable::await(Storage& storage, Seconds patience) {
  if (!storage.addressable || storage.transfer->done()) return true;
  const Seconds start = now_();
  const Seconds from = timeline_->clock();
  const auto stall = timeline_->announce(Activity::kStall, storage.size());
  const bool done = storage.transfer->wait_for(patience);
  count_stall_on(storage, start, from);
  return done;
}

// `start` is on the engine's clock, and `from` on the tier's.
void StorageTable::count_stall_on(const Storage& storage, Seconds start, Seconds from) {
  counters_->stall_seconds += now_() - start + tier_->take_stall();
  timeline_->add({Activity::kStall, storage.reason, storage.id(), storage.size(), from,
                  Interval{from, timeline_->clock()}});
}

std::exception_ptr StorageTable::finish_oldest_write() { return finish(*leaving_.front()); }

std::exception_ptr StorageTable::reap() {
  std::exception_ptr failed_write;
  while (!leaving_.empty() && leaving_.front()->transfer->done()) {
    if (const std::exception_ptr error = finish_oldest_write()) failed_write = error;
  }
  // A failed load is tried again, and reported, when an operator needs the storage.
  while (!arriving_.empty() && arriving_.front()->transfer->done()) finish(*arriving_.front());
  return failed_write;
}

std::exception_ptr StorageTable::settle(Storage& storage, bool withdrawn) {
  const CompletionPtr transfer = std::move(storage.transfer);
  const bool outbound = storage.state == State::kLeaving;
  const bool stalls = !transfer->done();
  const Seconds start = stalls ? now_() : 0;
  const Seconds waiting_from = timeline_->clock();
  std::exception_ptr error;
  try {
    const auto stall = stalls ? timeline_->announce(Activity::kStall, storage.size()) : nullptr;
    transfer->wait();
  } catch (const Abandoned&) {
    withdrawn = true;
  } catch (const std::exception& cause) {
    log_move("could not move", storage, cause.what());
    error = std::current_exception();
    if (outbound && storage.policy == SavePolicy::kSwap) failed_hint_ = error;
  }
  if (stalls) count_stall_on(storage, start, waiting_from);
  if (withdrawn) log_move("leave", storage, "its transfer was withdrawn");

  const bool moved = !withdrawn && !error;
  if (moved) {
    (outbound ? counters_->swapped_out_bytes : counters_->swapped_in_bytes) += storage.size();
    note_done(storage, outbound ? Activity::kSwapOut : Activity::kSwapIn, transfer->ran());
  }
  std::deque<Storage*>& queue = outbound ? leaving_ : arriving_;
  queue.erase(std::ranges::find(queue, &storage));
  transition(storage, outbound == moved ? State::kSwapped : State::kResident);
  return error;
}

void StorageTable::transition(Storage& storage, State next) {
  if (!allowed(storage.state, next)) throw std::logic_error("ebbtide: impossible change of state");
  sums_.add(storage, -1);
  storage.state = next;
  storage.untouched = false;
  sums_.add(storage, 1);
  if (storage.owner) storage.owner->set_resident(next == State::kResident);
}

void StorageTable::Sums::add(const Storage& storage, Bytes sign) {
  const Bytes size = sign * storage.size();
  if (storage.must_load() && !storage.untouched) swapped += size;
  if (storage.state == State::kDropped) dropped += size;
  if (storage.state == State::kLeaving) leaving += size;
  if (storage.state == State::kSwapped && storage.address_taken) swapped_with_address_taken += size;
  if (!storage.takes_memory()) return;
  resident += size;
  if (storage.unmovable != UnmovableReason::kNone) unmovable += size;
  if (storage.unmovable == UnmovableReason::kOutside) outside += size;
}

void StorageTable::check_invariants() const {
  Sums sums;
  std::size_t transfers = 0;
  for (const Storage& storage : list_) {
    sums.add(storage, 1);
    const auto listed = by_address_.find(storage.bytes.data);
    require(find(storage.id()) == &storage && listed != by_address_.end() &&
                &*listed->second == &storage,
            "every storage is found by its id and by its address");
    const bool leaving = storage.state == State::kLeaving;
    const bool moving = leaving || storage.state == State::kArriving;
    require(moving == (storage.transfer != nullptr), "just the storages in flight have a transfer");
    require(!moving || std::ranges::count(leaving ? leaving_ : arriving_, &storage) == 1,
            "a storage in flight is queued once, in its direction");
    require(storage.pins >= 0 && storage.held >= 0 && storage.awaited >= 0 && storage.writers >= 0,
            "no count of a storage's users is negative");
    transfers += moving ? 1 : 0;
  }
  require(by_id_.size() == list_.size() && by_address_.size() == list_.size() &&
              leaving_.size() + arriving_.size() == transfers,
          "no index or queue has a stale entry");
  require(sums == sums_, "the sums are those of the storages");
}

}  // namespace ebbtide
