#include "runtime/residency.h"

#include <algorithm>
#include <stdexcept>

#include "memory/abandoning.h"
#include "runtime/log.h"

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
    case Reason::kOrder:
      return "ordered by hand";
  }
  return "";
}

}  // namespace

Storage& Residency::add(std::unique_ptr<Block> block, os::Span bytes, State state,
                        std::int64_t born) {
  Storage& storage = storages_.emplace_back();
  by_address_[bytes.data] = std::prev(storages_.end());
  storage.facts = {.id = StorageId{++last_id_}, .size = block->size(), .born = born};
  storage.bytes = bytes;
  storage.block = std::move(block);
  storage.state = state;
  storage.last_use = clock_;
  by_id_[storage.id()] = &storage;
  tally(storage, 1);
  return storage;
}

void Residency::remove(Storage& storage) {
  interrupt(storage);
  tally(storage, -1);
  by_id_.erase(storage.id());
  storages_.erase(by_address_.extract(storage.bytes.data).mapped());
}

Storage* Residency::find(StorageId id) const {
  const auto entry = by_id_.find(id);
  return entry == by_id_.end() ? nullptr : entry->second;
}

Storage* Residency::find(const std::byte* address) {
  const auto after = by_address_.upper_bound(address);
  if (after == by_address_.begin()) return nullptr;
  Storage& storage = *std::prev(after)->second;
  return address == storage.bytes.data || (storage.addressable && address < storage.bytes.end())
             ? &storage
             : nullptr;
}

bool Residency::overlaps(os::Span bytes) {
  const auto next = by_address_.lower_bound(bytes.data);
  return find(bytes.data) != nullptr || (next != by_address_.end() && next->first < bytes.end());
}

void Residency::set_anchor(Storage& storage, Anchor anchor) {
  tally(storage, -1);
  storage.anchor = anchor;
  tally(storage, 1);
}

void Residency::set_untouched(Storage& storage) {
  tally(storage, -1);
  storage.untouched = true;
  tally(storage, 1);
}

void Residency::expose(Storage& storage) {
  interrupt(storage);
  storage.block->expose();
  tally(storage, -1);
  storage.address_taken = true;
  tally(storage, 1);
}

void Residency::connect(Link* link, Counters* counters, Journal* journal) {
  link_ = link;
  counters_ = counters;
  journal_ = journal;
}

void Residency::start_out(Storage& storage, Reason reason, bool far) {
  storage.transfer = far ? link_->swap_far(*storage.block) : link_->swap_out(*storage.block);
  note_leaving(storage, reason);
}

void Residency::start_out_by_route(Storage& storage, Reason reason, Bytes pack) {
  storage.transfer = link_->swap_by(*storage.block, storage.route, pack);
  note_leaving(storage, reason);
}

void Residency::note_leaving(Storage& storage, Reason reason) {
  transition(storage, State::kLeaving);
  leaving_.push_back(&storage);
  if (reason == Reason::kRescue) ++counters_->rescues;
  note_request(storage, Activity::kSwapOut, reason);
  log_move("swap out", storage, describe(reason));
}

void Residency::note_request(Storage& storage, Activity activity, Reason reason) {
  storage.reason = reason;
  storage.asked = journal_->clock();
  std::ignore = journal_->announce(activity, storage.size());
}

void Residency::note_done(const Storage& storage, Activity activity, Interval time) {
  // An unchanged storage leaves a device with no copy, and so at no known time.
  time = {std::max(time.start, storage.asked), std::max(time.end, storage.asked)};
  journal_->add({activity, storage.reason, storage.id(), storage.size(), storage.asked, time});
}

void Residency::start_in(Storage& storage, Reason reason) {
  const bool urgent = reason == Reason::kDemand;
  storage.transfer =
      link_->swap_in(*storage.block, urgent ? Stream::Urgency::kUrgent : Stream::Urgency::kInOrder);
  transition(storage, State::kArriving);
  arriving_.push_back(&storage);
  if (urgent) ++counters_->demand_loads;
  note_request(storage, Activity::kSwapIn, reason);
  log_move("swap in", storage, describe(reason));
}

void Residency::drop(Storage& storage, Reason reason) {
  const Seconds start = now();
  if (observer_) observer_(storage);
  storage.block->drop();
  transition(storage, State::kDropped);
  counters_->dropped_bytes += storage.size();
  counters_->replay_seconds += now() - start;
  if (reason == Reason::kRescue) ++counters_->rescues;
  note_request(storage, Activity::kDrop, reason);
  note_done(storage, Activity::kDrop, {});
  log_move("drop", storage, describe(reason));
}

void Residency::refill(Storage& dropped, Storage& donor) {
  if (donor.state != State::kResident)
    throw std::runtime_error("ebbtide: a replay's result is away");
  dropped.block->refill(*donor.block);
  transition(dropped, State::kResident);
  dropped.last_use = clock_;
  if (counters_ != nullptr) {
    counters_->recomputed_bytes += dropped.size();
    note_request(dropped, Activity::kRebuild, Reason::kDemand);
    note_done(dropped, Activity::kRebuild, {});
  }
  log_move("rebuild", dropped, "it is needed");
}

void Residency::note_moved(Storage& storage) {
  if (storage.owner) storage.owner->set_resident(true);
  counters_->compacted_bytes += storage.size();
  log_move("move aside", storage, "a larger block needs its place");
}

void Residency::load_with(Storage& storage, const std::function<void()>& load) {
  transition(storage, State::kArriving);
  try {
    load();
    transition(storage, State::kResident);
  } catch (const std::runtime_error& cause) {
    log_move("could not move", storage, cause.what());
    transition(storage, State::kSwapped);
  }
}

std::exception_ptr Residency::finish(Storage& storage) {
  return storage.transfer ? settle(storage, false) : nullptr;
}

std::exception_ptr Residency::interrupt(Storage& storage) {
  if (!storage.transfer) return nullptr;
  storage.transfer->abandon();
  return settle(storage, storage.transfer->cancel());
}

void Residency::interrupt_all() {
  for (std::deque<Storage*>* queue : {&leaving_, &arriving_}) {
    while (!queue->empty()) interrupt(*queue->back());
  }
}

bool Residency::await(Storage& storage, Seconds patience) {
  if (!storage.addressable || storage.transfer->done()) return true;
  const Seconds start = now();
  const Seconds from = journal_->clock();
  const auto stall = journal_->announce(Activity::kStall, storage.size());
  const bool done = storage.transfer->wait_for(patience);
  count_stall_on(storage, start, from);
  return done;
}

// `start` is on the wall clock, and `from` on the journal's.
void Residency::count_stall_on(const Storage& storage, Seconds start, Seconds from) {
  counters_->stall_seconds += now() - start + link_->take_stall();
  journal_->add({Activity::kStall, storage.reason, storage.id(), storage.size(), from,
                 Interval{from, journal_->clock()}});
}

std::exception_ptr Residency::finish_oldest_write() { return finish(*leaving_.front()); }

std::exception_ptr Residency::reap() {
  std::exception_ptr failed_write;
  while (!leaving_.empty() && leaving_.front()->transfer->done()) {
    if (const std::exception_ptr error = finish_oldest_write()) failed_write = error;
  }
  // A failed load is tried again, and reported, when an operator needs the storage.
  while (!arriving_.empty() && arriving_.front()->transfer->done()) finish(*arriving_.front());
  return failed_write;
}

std::exception_ptr Residency::settle(Storage& storage, bool withdrawn) {
  const EventPtr transfer = std::move(storage.transfer);
  const bool outbound = storage.state == State::kLeaving;
  const Seconds start = transfer->done() ? 0 : now();
  const Seconds waiting_from = journal_->clock();
  std::exception_ptr error;
  try {
    const auto stall = start > 0 ? journal_->announce(Activity::kStall, storage.size()) : nullptr;
    transfer->wait();
  } catch (const Abandoned&) {
    withdrawn = true;
  } catch (const std::exception& cause) {
    log_move("could not move", storage, cause.what());
    error = std::current_exception();
    if (outbound && storage.wish == Wish::kSwap) failed_order_ = error;
  }
  if (start > 0) count_stall_on(storage, start, waiting_from);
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

void Residency::transition(Storage& storage, State next) {
  if (!allowed(storage.state, next)) throw std::logic_error("ebbtide: impossible change of state");
  tally(storage, -1);
  storage.state = next;
  storage.untouched = false;
  tally(storage, 1);
  if (storage.owner) storage.owner->set_resident(next == State::kResident);
}

void Residency::tally(const Storage& storage, Bytes sign) {
  const Bytes size = sign * storage.size();
  if (storage.takes_memory()) resident_ += size;
  if (storage.state == State::kSwapped && storage.anchor != Anchor::kMapped && !storage.untouched)
    swapped_ += size;
  if (storage.state == State::kDropped) dropped_ += size;
  if (storage.state == State::kLeaving) leaving_bytes_ += size;
  if (storage.state == State::kSwapped && storage.address_taken)
    swapped_with_address_taken_ += size;
  if (storage.anchor != Anchor::kNone && storage.takes_memory()) anchored_ += size;
  if (storage.anchor == Anchor::kOutside && storage.takes_memory()) outside_ += size;
}

}  // namespace ebbtide
