#include "engine/hints/manual_swapper.h"

#include <algorithm>

#include "base/errors.h"
#include "base/log.h"

namespace ebbtide {
namespace {

// In operators. A storage that others hold leaves when it has been idle for the least patience.
// If the forward pass then wants it back within the most, the later ones wait that long.
constexpr std::int64_t kLeastPatience = 2;
constexpr std::int64_t kMostPatience = 48;
// At parked storages, for each operator.
constexpr std::int64_t kLooks = 16;

}  // namespace

HintId ManualSwapper::add(Storage& storage, const SwapHint& hint) {
  apply(prefetch_queue_.restart());
  backward_ = false;
  active_ = true;
  if (due_.empty() && storages_.swapped() == 0) patience_ = 0;

  const HintId id{++last_id_};
  entries_.emplace(id, Entry{storage.id(), hint, storage.writes});
  HintedStorage& hinted =
      hinted_.try_emplace(storage.id(), HintedStorage{.storage = &storage}).first->second;
  const RegionId last_region = hinted.region;
  count(hinted, id, hint, 1);
  if (hint.lapses) erase(std::exchange(hinted.lapsing, id), false);

  if (hint.policy == SavePolicy::kSwap) {
    Region& region = open_[hint.region];
    if (last_region != hint.region) region.bytes += storage.size();
    if (hint.for_replay) region.for_replay.push_back(id);
    prefetch_queue_.add({.hint = id,
                         .region = hint.region,
                         .size = storage.size(),
                         .first = hint.node,
                         .last = hint.node,
                         .punctual = hint.group != GroupId::kNone});
    hinted.launched = false;
    hinted.idle_since = clock_;
    due_.insert(storage.id());
  }
  // A plan cannot know when the program will launch a group.
  const bool manual = storage.policy == SavePolicy::kSwap && hinted.group != GroupId::kNone;
  session_->trace_policy(storage, manual ? SavePolicy::kNone : storage.policy);
  return id;
}

// Adds a hint to its storage, or takes it away. The strongest policy holds, and the newest route.
void ManualSwapper::count(HintedStorage& hinted, HintId id, const SwapHint& hint, int change) {
  std::set<HintId>& alike = hinted.hints[hint.policy];
  change > 0 ? void(alike.insert(id)) : void(alike.erase(id));
  if (alike.empty()) hinted.hints.erase(hint.policy);
  if (hint.holds) hinted.references += change;
  if (hint.policy == SavePolicy::kSwap && hint.even_if_shared) hinted.even_if_shared += change;
  hinted.pooled = hinted.pooled || hint.route.pool;

  Storage& storage = *hinted.storage;
  storage.policy = hinted.hints.empty() ? SavePolicy::kNone : hinted.hints.rbegin()->first;
  storage.route = {};
  if (const auto swaps = hinted.hints.find(SavePolicy::kSwap); swaps != hinted.hints.end()) {
    const SwapHint& newest = entries_.at(*swaps->second.rbegin()).hint;
    hinted.region = newest.region;
    hinted.group = newest.group;
    storage.route = {newest.route.pool, newest.route.packed && storage.size() < kPack};
  }
}

void ManualSwapper::remove(HintId hint) { erase(hint, false); }

void ManualSwapper::erase(HintId hint, bool aborted) {
  const auto entry = entries_.extract(hint);
  if (!entry) return;
  prefetch_queue_.remove(hint);
  const StorageId storage = entry.mapped().storage;
  HintedStorage& hinted = hinted_.at(storage);
  if (entry.mapped().called) --hinted.calls;
  count(hinted, hint, entry.mapped().hint, -1);
  if (!hinted.hints.empty()) return void(due_.insert(storage));
  ended_.push_back({storage, hinted.pooled, aborted});
  forget(*hinted.storage);
}

void ManualSwapper::forget(const Storage& storage) {
  const auto hinted = hinted_.extract(storage.id());
  if (!hinted) return;
  for (const auto& [policy, hints] : hinted.mapped().hints) {
    for (const HintId hint : hints) {
      entries_.erase(hint);
      prefetch_queue_.remove(hint);
    }
  }
  due_.erase(storage.id());
}

void ManualSwapper::end_region(RegionId region, NodeNumber first, NodeNumber last) {
  const auto ended = open_.extract(region);
  if (!ended) return;
  for (const HintId hint : ended.mapped().for_replay) prefetch_queue_.stretch(hint, first, last);
  // Whoever takes the region's results gets the chance to use them first.
  for (const StorageId storage : due_) {
    if (HintedStorage& hinted = hinted_.at(storage); hinted.region == region)
      hinted.idle_since = clock_;
  }
  last_region_bytes_ = std::max(last_region_bytes_, ended.mapped().bytes);
  send_due(Urge::kPacks);
  last_region_bytes_ = ended.mapped().bytes;
}

void ManualSwapper::apply(const BackwardPrefetchQueue::Change& change) {
  for (const auto* hints : {&change.cancelled, &change.passed}) {
    for (const HintId hint : *hints) {
      const auto entry = entries_.find(hint);
      if (entry == entries_.end() || !std::exchange(entry->second.called, false)) continue;
      --hinted_.at(entry->second.storage).calls;
      due_.insert(entry->second.storage);
      if (entry->second.hint.lapses && hints == &change.passed) erase(hint, false);
    }
  }
  for (const HintId hint : change.called) {
    const auto entry = entries_.find(hint);
    if (entry == entries_.end() || std::exchange(entry->second.called, true)) continue;
    HintedStorage& hinted = hinted_.at(entry->second.storage);
    ++hinted.calls;
    fetch(hinted, prefetch_queue_.is_punctual(hint));
  }
}

bool ManualSwapper::unchanged(HintId hint) const {
  const auto entry = entries_.find(hint);
  if (entry == entries_.end()) return false;
  const Storage& storage = *hinted_.at(entry->second.storage).storage;
  return storage.writes == entry->second.writes && storage.watched();
}

std::exception_ptr ManualSwapper::take_failure() {
  storages_.reap();
  const std::exception_ptr write = storages_.take_failed_hint();
  const std::exception_ptr start = std::exchange(failure_, nullptr);
  return write ? write : start;
}

ManualSwapper::HintedStorage* ManualSwapper::find_hinted(StorageId storage) {
  const auto hinted = hinted_.find(storage);
  return hinted == hinted_.end() ? nullptr : &hinted->second;
}

void ManualSwapper::before(const Operation& operation) noexcept {
  if (session_->is_placeholder() || operation.replay || operation.in_kernel || operation.refused)
    return;
  for (const Pin& pin : operation.pinned) {
    HintedStorage* hinted = find_hinted(pin.storage);
    if (hinted == nullptr || !std::exchange(hinted->sent, false)) continue;
    if (operation.context.node) {
      fetch(*hinted, true);  // its pack
      continue;
    }
    const std::int64_t idle = clock_ - hinted->idle_since + 1;
    if (idle <= kMostPatience) patience_ = std::max(patience_, idle);
    hinted->patience = 2 * idle;
  }
  if (operation.context.node) reach(*operation.context.node);
}

void ManualSwapper::reach(NodeNumber node) noexcept {
  backward_ = active_ = true;
  if (!session_->is_placeholder() && node != kAnyNode) apply(prefetch_queue_.reach(node, window()));
}

void ManualSwapper::after(const Operation& operation) noexcept {
  ++clock_;
  for (const Pin& pin : operation.pinned) {
    if (HintedStorage* hinted = find_hinted(pin.storage)) {
      hinted->idle_since = clock_;
      due_.insert(pin.storage);
    }
  }
  if (!operation.replay && !operation.refused) send_due(Urge::kNone);
}

bool ManualSwapper::is_ready(const HintedStorage& hinted, Urge urge) const {
  const Storage& storage = *hinted.storage;
  if (storage.state != State::kResident || !storage.movable() || storage.awaited > 0 ||
      storage.has_external_view()) {
    return false;
  }
  if (hinted.references > 0 && storage.owner && storage.owner->holders() <= hinted.references) {
    return true;
  }
  if (hinted.even_if_shared == 0) return false;
  const std::int64_t patience =
      backward_ ? kMostPatience : std::max({kLeastPatience, patience_, hinted.patience});
  return urge == Urge::kAll ||
         (!open_.contains(hinted.region) && clock_ - hinted.idle_since > patience) ||
         (urge == Urge::kLaunch && hinted.references == 0);
}

void ManualSwapper::unpark() {
  unparked_at_ = clock_;
  for (const StorageId storage : std::exchange(parked_, {})) {
    if (hinted_.contains(storage)) due_.insert(storage);
  }
}

void ManualSwapper::send_due(Urge urge, GroupId only) noexcept {
  if (session_->is_placeholder()) return;
  storages_.reap();
  if (urge >= Urge::kLaunch || std::ssize(parked_) <= kLooks * (clock_ - unparked_at_)) unpark();
  std::vector<HintedStorage*> alone;
  std::map<const PinnedPool*, std::vector<HintedStorage*>> packs;
  Bytes packed = 0;
  for (auto next = due_.begin(); next != due_.end();) {
    HintedStorage& hinted = hinted_.at(*next);
    const Storage& storage = *hinted.storage;
    if (!hinted.may_leave() || storage.away() || storage.state == State::kDropped) {
      next = due_.erase(next);
      continue;
    }
    const bool ready = is_ready(hinted, urge);
    if (!ready && clock_ - hinted.idle_since > 2 * kMostPatience) {
      parked_.push_back(*next);
      next = due_.erase(next);
      continue;
    }
    ++next;
    if (!ready || (only != GroupId::kNone && hinted.group != only)) continue;
    (storage.route.packed ? packs[storage.route.pool.get()] : alone).push_back(&hinted);
    if (storage.route.packed) packed += storage.size();
  }
  const bool throttled = urge < Urge::kLaunch && !session_->watching();
  for (HintedStorage* hinted : alone) send({&hinted, 1}, throttled);
  // One that comes after its region has ended waits for the next region's, but not for ever.
  if (packed == 0 || !open_.empty()) pack_since_ = clock_;
  if (urge == Urge::kNone && packed < std::min(kPack, window()) &&
      clock_ - pack_since_ < kMostPatience) {
    return;
  }
  for (const auto& [pool, pack] : packs) send(pack, throttled);
}

void ManualSwapper::send(std::span<HintedStorage* const> group, bool throttled) {
  Bytes size = 0;
  for (const HintedStorage* hinted : group) size += hinted->storage->size();
  // A budget bounds the bytes in flight. Without one, a region's worth does.
  Bytes region = last_region_bytes_;
  for (const auto& [id, open] : open_) region = std::max(region, open.bytes);
  while (throttled && storages_.leaving() > 0 &&
         storages_.leaving() + size > std::min(region, window() + size)) {
    storages_.finish_oldest_write();
  }

  const auto pack = group.size() > 1 ? std::make_shared<std::vector<StorageId>>() : nullptr;
  for (HintedStorage* hinted : group) {
    Storage& storage = *hinted->storage;
    due_.erase(storage.id());
    try {
      session_->evictor().swap_out_for_hint(storage, pack ? size : 0);
      hinted->sent = true;
      hinted->pack = pack;
      if (pack) pack->push_back(storage.id());
    } catch (const std::exception& error) {
      log_debug("a storage stays although it was to be swapped: ", error.what());
      failure_ = std::current_exception();
    }
    size -= storage.size();
  }
}

// What a plan is about to load is left to it, since it knows when there is room.
void ManualSwapper::fetch(HintedStorage& hinted, bool manual) {
  if (session_->is_placeholder()) return;
  const auto load = [&](Storage& storage) {
    if (manual || !session_->evictor().will_load(storage)) {
      session_->evictor().prefetch_for_hint(storage, session_->watching());
    }
  };
  load(*hinted.storage);
  const auto pack = std::exchange(hinted.pack, nullptr);
  if (!pack) return;
  for (const StorageId member : std::exchange(*pack, {})) {
    if (HintedStorage* other = find_hinted(member)) load(*other->storage);
  }
}

Bytes ManualSwapper::window() const {
  const Budget& budget = session_->budget();
  return std::min(session_->tier().capacity().window,
                  session_->watching() ? budget.limit() / 8 : budget.total() / 32);
}

void ManualSwapper::command(GroupId group, Command command) {
  if (command == Command::kAbort) {
    std::vector<HintId> hints;
    for (const auto& [id, entry] : entries_) {
      if (entry.hint.group != group) continue;
      hints.push_back(id);
      storages_.interrupt(*hinted_.at(entry.storage).storage);
    }
    for (const HintId hint : hints) erase(hint, true);
    return;
  }

  std::vector<HintedStorage*> members;
  for (auto& [id, hinted] : hinted_) {
    if (hinted.group == group && hinted.storage->policy == SavePolicy::kSwap)
      members.push_back(&hinted);
  }
  std::ranges::sort(members, std::greater(), [](const HintedStorage* hinted) {
    return *hinted->hints.at(SavePolicy::kSwap).rbegin();
  });
  const bool outbound = command == Command::kLaunchOffload || command == Command::kWaitOffload;
  const bool waits = command == Command::kWaitOffload || command == Command::kWaitLoad;
  if (outbound) apply(prefetch_queue_.restart());
  for (HintedStorage* hinted : members) {
    hinted->launched = outbound;
    if (!outbound) fetch(*hinted, true);
    if (outbound && hinted->storage->state == State::kArriving)
      storages_.interrupt(*hinted->storage);
    if (outbound) due_.insert(hinted->storage->id());
  }
  if (outbound) send_due(waits ? Urge::kAll : Urge::kLaunch, group);
  for (HintedStorage* hinted : members) {
    if (waits) storages_.finish(*hinted->storage);
  }
}

}  // namespace ebbtide
