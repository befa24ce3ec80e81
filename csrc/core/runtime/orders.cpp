// Keeping the orders, and what they add up to for each storage.
#include "runtime/orders.h"

namespace ebbtide {

OrderId Orders::add(Storage& storage, const Order& order) {
  apply(agenda_.restart());
  backward_ = false;
  if (due_.empty() && residency_.swapped() == 0) patience_ = 0;

  const OrderId id{++last_id_};
  entries_.emplace(id, Entry{storage.id(), order, storage.writes});
  Ward& ward = wards_.try_emplace(storage.id(), Ward{.storage = &storage}).first->second;
  const std::vector<OrderId> earlier = order.lapses ? ward.orders : std::vector<OrderId>();
  ward.orders.push_back(id);
  for (const OrderId other : earlier) {
    if (entries_.at(other).order.lapses) erase(other, false);
  }

  if (order.wish == Wish::kSwap) {
    Region& region = open_[order.region];
    if (ward.region != order.region) region.bytes += storage.size();
    if (order.for_replay) region.for_replay.push_back(id);
    agenda_.add({.order = id,
                 .region = order.region,
                 .size = storage.size(),
                 .first = order.node,
                 .last = order.node,
                 .punctual = order.group != GroupId::kNone});
    ward.launched = false;
    ward.idle_since = clock_;
    due_.insert(storage.id());
  }
  summarise(ward);
  // A plan cannot know when the program will launch a group.
  const bool by_hand = storage.wish == Wish::kSwap && ward.group != GroupId::kNone;
  if (session_ != nullptr) session_->trace_wish(storage, by_hand ? Wish::kNone : storage.wish);
  return id;
}

void Orders::summarise(Ward& ward) {
  Storage& storage = *ward.storage;
  storage.wish = Wish::kNone;
  storage.route = {};
  ward.references = 0;
  ward.even_if_shared = false;
  for (const OrderId id : ward.orders) {
    const Order& order = entries_.at(id).order;
    storage.wish = std::max(storage.wish, order.wish);
    ward.references += order.holds ? 1 : 0;
    if (order.wish != Wish::kSwap) continue;
    ward.even_if_shared = ward.even_if_shared || order.even_if_shared;
    ward.region = order.region;
    ward.group = order.group;
    storage.route = {order.route.pool, order.route.packed && storage.size() < kPack};
  }
}

void Orders::withdraw(OrderId order) { erase(order, false); }

void Orders::erase(OrderId order, bool aborted) {
  const auto entry = entries_.extract(order);
  if (!entry) return;
  agenda_.remove(order);
  const StorageId storage = entry.mapped().storage;
  Ward& ward = wards_.at(storage);
  if (entry.mapped().called) --ward.calls;
  std::erase(ward.orders, order);
  summarise(ward);
  if (!ward.orders.empty()) return void(due_.insert(storage));
  released_.push_back({storage, entry.mapped().order.route.pool != nullptr, aborted});
  forget(*ward.storage);
}

void Orders::forget(const Storage& storage) {
  const auto ward = wards_.extract(storage.id());
  if (!ward) return;
  for (const OrderId order : ward.mapped().orders) {
    entries_.erase(order);
    agenda_.remove(order);
  }
  due_.erase(storage.id());
}

void Orders::end_region(RegionId region, NodeNumber first, NodeNumber last) {
  const auto ended = open_.extract(region);
  if (!ended) return;
  for (const OrderId order : ended.mapped().for_replay) agenda_.stretch(order, first, last);
  // Whoever takes the region's results gets the chance to use them first.
  for (const StorageId storage : due_) {
    if (Ward& ward = wards_.at(storage); ward.region == region) ward.idle_since = clock_;
  }
  last_region_bytes_ = std::max(last_region_bytes_, ended.mapped().bytes);
  send_due(Urge::kPacks);
  last_region_bytes_ = ended.mapped().bytes;
}

void Orders::apply(const Agenda::Change& change) {
  for (const auto* orders : {&change.let_go, &change.passed}) {
    for (const OrderId order : *orders) {
      const auto entry = entries_.find(order);
      if (entry == entries_.end() || !std::exchange(entry->second.called, false)) continue;
      --wards_.at(entry->second.storage).calls;
      due_.insert(entry->second.storage);
      if (entry->second.order.lapses && orders == &change.passed) erase(order, false);
    }
  }
  for (const OrderId order : change.called) {
    const auto entry = entries_.find(order);
    if (entry == entries_.end() || std::exchange(entry->second.called, true)) continue;
    Ward& ward = wards_.at(entry->second.storage);
    ++ward.calls;
    fetch(ward, agenda_.is_punctual(order));
  }
}

bool Orders::unchanged(OrderId order) const {
  const auto entry = entries_.find(order);
  if (entry == entries_.end()) return false;
  const Storage& storage = *wards_.at(entry->second.storage).storage;
  return storage.writes == entry->second.writes && storage.watched() && !storage.lent();
}

std::exception_ptr Orders::take_failure() {
  residency_.reap();
  const std::exception_ptr write = residency_.take_failed_order();
  const std::exception_ptr start = std::exchange(failure_, nullptr);
  return write ? write : start;
}

Orders::Ward* Orders::ward_of(StorageId storage) {
  const auto ward = wards_.find(storage);
  return ward == wards_.end() ? nullptr : &ward->second;
}

}  // namespace ebbtide
