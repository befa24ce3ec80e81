// When ordered storages leave, and when they come back.
#include "base/log.h"
#include "engine/hints/manual_swapper.h"

namespace ebbtide {
namespace {

// In operators. A storage that others hold leaves when it has been idle for the least patience.
// If the forward pass then wants it back within the most, the later ones wait that long.
constexpr std::int64_t kLeastPatience = 2;
constexpr std::int64_t kMostPatience = 48;
// At parked storages, for each operator.
constexpr std::int64_t kLooks = 16;

}  // namespace

void ManualSwapper::before(const Operation& operation) noexcept {
  if (session_ == nullptr || operation.replay || operation.in_kernel || operation.refused) return;
  for (const Pin& pin : operation.pinned) {
    Ward* ward = ward_of(pin.storage);
    if (ward == nullptr || !std::exchange(ward->sent, false)) continue;
    if (operation.context.node) {
      fetch(*ward, true);  // its pack
      continue;
    }
    const std::int64_t idle = clock_ - ward->idle_since + 1;
    if (idle <= kMostPatience) patience_ = std::max(patience_, idle);
    ward->patience = 2 * idle;
  }
  if (operation.context.node) reach(*operation.context.node);
}

void ManualSwapper::reach(NodeNumber node) noexcept {
  backward_ = active_ = true;
  if (session_ != nullptr && node != kAnyNode) apply(prefetch_queue_.reach(node, window()));
}

void ManualSwapper::after(const Operation& operation) noexcept {
  ++clock_;
  for (const Pin& pin : operation.pinned) {
    if (Ward* ward = ward_of(pin.storage)) {
      ward->idle_since = clock_;
      due_.insert(pin.storage);
    }
  }
  if (!operation.replay && !operation.refused) send_due(Urge::kNone);
}

bool ManualSwapper::is_ready(const Ward& ward, Urge urge) const {
  const Storage& storage = *ward.storage;
  if (storage.state != State::kResident || !storage.movable() || storage.awaited > 0 ||
      storage.lent()) {
    return false;
  }
  if (ward.references > 0 && storage.owner && storage.owner->holders() <= ward.references) {
    return true;
  }
  if (ward.even_if_shared == 0) return false;
  const std::int64_t patience =
      backward_ ? kMostPatience : std::max({kLeastPatience, patience_, ward.patience});
  return urge == Urge::kAll ||
         (!open_.contains(ward.region) && clock_ - ward.idle_since > patience) ||
         (urge == Urge::kLaunch && ward.references == 0);
}

void ManualSwapper::unpark() {
  unparked_at_ = clock_;
  for (const StorageId storage : std::exchange(parked_, {})) {
    if (wards_.contains(storage)) due_.insert(storage);
  }
}

void ManualSwapper::send_due(Urge urge, GroupId only) noexcept {
  if (session_ == nullptr) return;
  storages_.reap();
  if (urge >= Urge::kLaunch || std::ssize(parked_) <= kLooks * (clock_ - unparked_at_)) unpark();
  std::vector<Ward*> alone;
  std::map<const PinnedPool*, std::vector<Ward*>> packs;
  Bytes packed = 0;
  for (auto next = due_.begin(); next != due_.end();) {
    Ward& ward = wards_.at(*next);
    const Storage& storage = *ward.storage;
    if (!ward.may_leave() || storage.away() || storage.state == State::kDropped) {
      next = due_.erase(next);
      continue;
    }
    const bool ready = is_ready(ward, urge);
    if (!ready && clock_ - ward.idle_since > 2 * kMostPatience) {
      parked_.push_back(*next);
      next = due_.erase(next);
      continue;
    }
    ++next;
    if (!ready || (only != GroupId::kNone && ward.group != only)) continue;
    (storage.route.packed ? packs[storage.route.pool.get()] : alone).push_back(&ward);
    if (storage.route.packed) packed += storage.size();
  }
  const bool throttled = urge < Urge::kLaunch && !session_->watching();
  for (Ward* ward : alone) send({&ward, 1}, throttled);
  // One that comes after its region has ended waits for the next region's, but not for ever.
  if (packed == 0 || !open_.empty()) pack_since_ = clock_;
  if (urge == Urge::kNone && packed < std::min(kPack, window()) &&
      clock_ - pack_since_ < kMostPatience) {
    return;
  }
  for (const auto& [pool, pack] : packs) send(pack, throttled);
}

void ManualSwapper::send(std::span<Ward* const> wards, bool throttled) {
  Bytes size = 0;
  for (const Ward* ward : wards) size += ward->storage->size();
  // A budget bounds the bytes in flight. Without one, a region's worth does.
  Bytes region = last_region_bytes_;
  for (const auto& [id, open] : open_) region = std::max(region, open.bytes);
  while (throttled && storages_.leaving() > 0 &&
         storages_.leaving() + size > std::min(region, window() + size)) {
    storages_.finish_oldest_write();
  }

  const auto pack = wards.size() > 1 ? std::make_shared<std::vector<StorageId>>() : nullptr;
  for (Ward* ward : wards) {
    Storage& storage = *ward->storage;
    due_.erase(storage.id());
    try {
      session_->evictor().send(storage, pack ? size : 0);
      ward->sent = true;
      ward->pack = pack;
      if (pack) pack->push_back(storage.id());
    } catch (const std::exception& error) {
      log_debug("a storage stays although it was to be swapped: ", error.what());
      failure_ = std::current_exception();
    }
    size -= storage.size();
  }
}

// What a plan is about to load is left to it, since it knows when there is room.
void ManualSwapper::fetch(Ward& ward, bool by_hand) {
  if (session_ == nullptr) return;
  const auto load = [&](Storage& storage) {
    if (by_hand || !session_->evictor().will_load(storage)) {
      session_->evictor().fetch(storage, session_->watching());
    }
  };
  load(*ward.storage);
  const auto pack = std::exchange(ward.pack, nullptr);
  if (!pack) return;
  for (const StorageId member : std::exchange(*pack, {})) {
    if (Ward* other = ward_of(member)) load(*other->storage);
  }
}

Bytes ManualSwapper::window() const {
  const Budget& budget = session_->budget();
  return std::min(session_->tier().window(),
                  session_->watching() ? budget.limit() / 8 : budget.total() / 32);
}

void ManualSwapper::command(GroupId group, Command command) {
  if (command == Command::kAbort) {
    std::vector<HintId> orders;
    for (const auto& [id, entry] : entries_) {
      if (entry.order.group != group) continue;
      orders.push_back(id);
      storages_.interrupt(*wards_.at(entry.storage).storage);
    }
    for (const HintId order : orders) erase(order, true);
    return;
  }

  std::vector<Ward*> members;
  for (auto& [id, ward] : wards_) {
    if (ward.group == group && ward.storage->policy == SavePolicy::kSwap) members.push_back(&ward);
  }
  std::ranges::sort(members, std::greater(),
                    [](const Ward* ward) { return *ward->orders.at(SavePolicy::kSwap).rbegin(); });
  const bool outbound = command == Command::kLaunchOffload || command == Command::kWaitOffload;
  const bool waits = command == Command::kWaitOffload || command == Command::kWaitLoad;
  if (outbound) apply(prefetch_queue_.restart());
  for (Ward* ward : members) {
    ward->launched = outbound;
    if (!outbound) fetch(*ward, true);
    if (outbound && ward->storage->state == State::kArriving) storages_.interrupt(*ward->storage);
    if (outbound) due_.insert(ward->storage->id());
  }
  if (outbound) send_due(waits ? Urge::kAll : Urge::kLaunch, group);
  for (Ward* ward : members) {
    if (waits) storages_.finish(*ward->storage);
  }
}

}  // namespace ebbtide
