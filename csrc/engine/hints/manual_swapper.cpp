// Keeping the orders, and what they add up to for each storage.
#include "engine/hints/manual_swapper.h"

namespace ebbtide {

HintId ManualSwapper::add(Storage& storage, const SwapHint& order) {
  apply(prefetch_queue_.restart());
  backward_ = false;
  active_ = true;
  if (due_.empty() && storages_.swapped() == 0) patience_ = 0;

  const HintId id{++last_id_};
  entries_.emplace(id, Entry{storage.id(), order, storage.writes});
  Ward& ward = wards_.try_emplace(storage.id(), Ward{.storage = &storage}).first->second;
  const RegionId last_region = ward.region;
  count(ward, id, order, 1);
  if (order.lapses) erase(std::exchange(ward.lapsing, id), false);

  if (order.policy == SavePolicy::kSwap) {
    Region& region = open_[order.region];
    if (last_region != order.region) region.bytes += storage.size();
    if (order.for_replay) region.for_replay.push_back(id);
    prefetch_queue_.add({.order = id,
                         .region = order.region,
                         .size = storage.size(),
                         .first = order.node,
                         .last = order.node,
                         .punctual = order.group != GroupId::kNone});
    ward.launched = false;
    ward.idle_since = clock_;
    due_.insert(storage.id());
  }
  // A plan cannot know when the program will launch a group.
  const bool by_hand = storage.policy == SavePolicy::kSwap && ward.group != GroupId::kNone;
  if (session_ != nullptr)
    session_->trace_policy(storage, by_hand ? SavePolicy::kNone : storage.policy);
  return id;
}

// Adds an order to its ward, or takes it away. The strongest wish holds, and the newest route.
void ManualSwapper::count(Ward& ward, HintId id, const SwapHint& order, int change) {
  std::set<HintId>& alike = ward.orders[order.policy];
  change > 0 ? void(alike.insert(id)) : void(alike.erase(id));
  if (alike.empty()) ward.orders.erase(order.policy);
  if (order.holds) ward.references += change;
  if (order.policy == SavePolicy::kSwap && order.even_if_shared) ward.even_if_shared += change;
  ward.pooled = ward.pooled || order.route.pool;

  Storage& storage = *ward.storage;
  storage.policy = ward.orders.empty() ? SavePolicy::kNone : ward.orders.rbegin()->first;
  storage.route = {};
  if (const auto swaps = ward.orders.find(SavePolicy::kSwap); swaps != ward.orders.end()) {
    const SwapHint& newest = entries_.at(*swaps->second.rbegin()).order;
    ward.region = newest.region;
    ward.group = newest.group;
    storage.route = {newest.route.pool, newest.route.packed && storage.size() < kPack};
  }
}

void ManualSwapper::withdraw(HintId order) { erase(order, false); }

void ManualSwapper::erase(HintId order, bool aborted) {
  const auto entry = entries_.extract(order);
  if (!entry) return;
  prefetch_queue_.remove(order);
  const StorageId storage = entry.mapped().storage;
  Ward& ward = wards_.at(storage);
  if (entry.mapped().called) --ward.calls;
  count(ward, order, entry.mapped().order, -1);
  if (!ward.orders.empty()) return void(due_.insert(storage));
  released_.push_back({storage, ward.pooled, aborted});
  forget(*ward.storage);
}

void ManualSwapper::forget(const Storage& storage) {
  const auto ward = wards_.extract(storage.id());
  if (!ward) return;
  for (const auto& [policy, orders] : ward.mapped().orders) {
    for (const HintId order : orders) {
      entries_.erase(order);
      prefetch_queue_.remove(order);
    }
  }
  due_.erase(storage.id());
}

void ManualSwapper::end_region(RegionId region, NodeNumber first, NodeNumber last) {
  const auto ended = open_.extract(region);
  if (!ended) return;
  for (const HintId order : ended.mapped().for_replay) prefetch_queue_.stretch(order, first, last);
  // Whoever takes the region's results gets the chance to use them first.
  for (const StorageId storage : due_) {
    if (Ward& ward = wards_.at(storage); ward.region == region) ward.idle_since = clock_;
  }
  last_region_bytes_ = std::max(last_region_bytes_, ended.mapped().bytes);
  send_due(Urge::kPacks);
  last_region_bytes_ = ended.mapped().bytes;
}

void ManualSwapper::apply(const BackwardPrefetchQueue::Change& change) {
  for (const auto* orders : {&change.let_go, &change.passed}) {
    for (const HintId order : *orders) {
      const auto entry = entries_.find(order);
      if (entry == entries_.end() || !std::exchange(entry->second.called, false)) continue;
      --wards_.at(entry->second.storage).calls;
      due_.insert(entry->second.storage);
      if (entry->second.order.lapses && orders == &change.passed) erase(order, false);
    }
  }
  for (const HintId order : change.called) {
    const auto entry = entries_.find(order);
    if (entry == entries_.end() || std::exchange(entry->second.called, true)) continue;
    Ward& ward = wards_.at(entry->second.storage);
    ++ward.calls;
    fetch(ward, prefetch_queue_.is_punctual(order));
  }
}

bool ManualSwapper::unchanged(HintId order) const {
  const auto entry = entries_.find(order);
  if (entry == entries_.end()) return false;
  const Storage& storage = *wards_.at(entry->second.storage).storage;
  return storage.writes == entry->second.writes && storage.watched();
}

std::exception_ptr ManualSwapper::take_failure() {
  storages_.reap();
  const std::exception_ptr write = storages_.take_failed_hint();
  const std::exception_ptr start = std::exchange(failure_, nullptr);
  return write ? write : start;
}

ManualSwapper::Ward* ManualSwapper::ward_of(StorageId storage) {
  const auto ward = wards_.find(storage);
  return ward == wards_.end() ? nullptr : &ward->second;
}

}  // namespace ebbtide
