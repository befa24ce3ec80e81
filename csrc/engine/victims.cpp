#include "engine/victims.h"

#include <cmath>

#include "engine/recompute/recipes.h"

namespace ebbtide {
namespace {

// Some of a transfer's time is hidden behind computing, even with no plan.
constexpr double kExposedShare = 0.5;
constexpr double kPriceOfFullDisk = 1e6;
// Pinned memory is kept for good, so it has a price even where pinning is fast.
constexpr double kFastestPinning = 4e9;

// What the program keeps goes last, since only the budget outranks it. What it swaps goes first.
double markup(SavePolicy policy) {
  if (policy == SavePolicy::kKeep) return kPriceOfFullDisk * kPriceOfFullDisk;
  if (policy == SavePolicy::kPreferKeep) return kPriceOfPreference;
  return policy == SavePolicy::kSwap ? 1 / kPriceOfPreference : 1;
}

// The space below gets dearer as it fills, so that some is left for what cannot be recomputed.
double scarcity(Bytes used, Bytes space) {
  if (used > space) return kPriceOfFullDisk;
  const double free = 1 - static_cast<double>(used) / static_cast<double>(space + 1);
  return std::min(1 / (free * free * free), kPriceOfFullDisk);
}

bool costlier(const Victims::Victim& a, const Victims::Victim& b) {
  return std::pair(a.price, a.storage->id()) > std::pair(b.price, b.storage->id());
}

}  // namespace

bool can_drop(const Storage& storage) {
  const Version* version = storage.version.get();
  return storage.activation && version != nullptr && version->recipe && version->defined &&
         version->wanted == 0 && storage.movable() && storage.awaited == 0 && !storage.retained &&
         storage.state == State::kResident && storage.watched() &&
         storage.policy != SavePolicy::kKeep;
}

Victims::Victims(StorageTable& storages, const StepTracker& tracker, const Tier& tier,
                 std::int64_t nearest, Bytes largest)
    : storages_(storages),
      capacity_(tier.capacity()),
      machine_(tier.machine()),
      below_at_first_(storages.swapped() + storages.leaving()) {
  Bytes swappable = 0;
  for (Storage& storage : storages.all()) {
    if (!storage.movable() || !storage.takes_memory() || storage.away() || storage.size() > largest)
      continue;
    const auto use = tracker.next_use(storage.id(), storage.size());
    const std::int64_t distance = use ? use->distance : storages.clock() - storage.last_use;
    if (distance <= nearest) continue;
    if (const std::optional<Victim> victim = priced(storage, distance, Search::kNone)) {
      heap_.push_back(*victim);
      (can_drop(storage) ? total_ : swappable) += storage.size();
    }
  }
  total_ +=
      std::clamp<Bytes>(capacity_.cap - storages.swapped() - storages.leaving(), 0, swappable);
  std::ranges::make_heap(heap_, costlier);
}

std::optional<Victims::Victim> Victims::priced(Storage& storage, std::int64_t distance,
                                               Search search) const {
  const Bytes size = storage.size();
  const Bytes on_disk = storages_.swapped() + storages_.leaving() + size;
  std::optional<Seconds> swap;
  Seconds pinning = 0;
  if (on_disk <= capacity_.cap) {
    const bool clean = storage.state == State::kArriving || storage.block->has_clean_copy();
    const Seconds on_link = machine_.write_time(clean ? 0 : size) + machine_.read_time(size);
    swap = (2 * machine_.cost(size) + kExposedShare * on_link) * scarcity(on_disk, capacity_.space);
    if (!clean && on_disk - below_at_first_ > capacity_.pinned_free) {
      pinning = static_cast<double>(size) / std::min(machine_.pin_speed, kFastestPinning);
      *swap += pinning;
    }
  }
  std::optional<Seconds> drop;
  // The search is not worth its time where the operator alone costs more.
  if (can_drop(storage) && (!swap || (storage.policy != SavePolicy::kSwap &&
                                      storage.version->recipe->seconds < *swap))) {
    drop = machine_.cost_per_drop + (search == Search::kNone
                                         ? storage.version->recipe->seconds
                                         : RecipeBook::drop_cost(*storage.version));
  }
  if (!swap && !drop) return std::nullopt;
  const bool dropping = !swap || (drop && *drop < *swap);
  // A long idle time is little reason to pin, or a first step would push out all the weights.
  const auto idle = static_cast<double>(distance + 1);
  const double freed =
      static_cast<double>(size) * (!dropping && pinning > 0 ? std::sqrt(idle) : idle);
  return Victim{&storage, distance, dropping,
                markup(storage.policy) * (dropping ? *drop : *swap) / freed};
}

// The heap's prices are lower bounds, and each eviction makes its neighbours and the disk cost
// more. So a price is checked before it is paid.
std::optional<Victims::Victim> Victims::next() {
  while (!heap_.empty()) {
    std::ranges::pop_heap(heap_, costlier);
    const Victim stale = heap_.back();
    heap_.pop_back();
    const std::optional<Victim> fresh = priced(*stale.storage, stale.distance, Search::kNeighbours);
    if (!fresh) continue;
    if (fresh->price <= stale.price) return fresh;
    heap_.push_back(*fresh);
    std::ranges::push_heap(heap_, costlier);
  }
  return std::nullopt;
}

}  // namespace ebbtide
