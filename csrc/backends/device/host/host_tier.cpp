#include "backends/device/host/host_tier.h"

#include <bit>

namespace ebbtide {
namespace {

// This much takes so little time to pin that it counts as pinned.
constexpr Bytes kPinnedAtOnce = 256 * kMiB;

Bytes group_size(Bytes budget, Bytes most) {
  return round_down(std::clamp(budget / 32, 256 * kKiB, most), 64 * kKiB);
}

Bytes probe_size(Bytes budget) {
  return static_cast<Bytes>(std::bit_floor<std::uint64_t>(std::min(budget / 8, 16 * kMiB)));
}

}  // namespace

std::shared_ptr<HostStore> HostTier::make_store(Device& device, const SessionOptions& options) {
  return std::make_shared<HostStore>(device.pinned_memory(), options.host_budget,
                                     options.disk.open(), options.disk.caps.space);
}

HostTier::HostTier(Device& device, const BlockMap<DeviceBlock>& blocks,
                   const SessionOptions& options, std::shared_ptr<HostStore> store, bool tuned)
    : blocks_(blocks),
      disk_(options.disk),
      store_(std::move(store)),
      link_(device, store_, tuned ? group_size(options.budget, 4 * kMiB) : 0,
            tuned ? probe_size(options.budget) : 0, group_size(options.budget, 64 * kMiB)),
      pinner_(device, *store_) {}

CompletionPtr HostTier::swap_out(const Storage& storage, Destination destination) {
  if (observer_) observer_(storage);
  return link_.swap_out(blocks_.of(storage), destination.to_disk,
                        destination.routed ? storage.route.pool : nullptr, destination.pack);
}

CompletionPtr HostTier::swap_in(const Storage& storage, WorkQueue::Urgency urgency) {
  has_place_for(storage);
  return link_.swap_in(blocks_.of(storage), urgency);
}

bool HostTier::make_room(const Storage& storage, StorageTable& storages) {
  return storage.block->has_clean_copy() ||
         storages.swapped() + storages.leaving() + storage.size() <= capacity().cap;
}

Tier::Capacity HostTier::capacity() const {
  const auto held = store_->lock();
  const HostStore::Client& own = link_.client();
  const Bytes pinned = store_->cap() - store_->staging() - store_->set_aside_bytes();
  const Bytes disk = store_->file() != nullptr ? disk_.caps.space : 0;
  const Bytes so_far = pinned_so_far();
  const auto with_borrowed = [&](Bytes size) { return std::min(size + own.borrowed, kUnlimited); };
  return {
      .cap = with_borrowed(store_->left_for(own, pinned + disk)),
      .space = with_borrowed(store_->share_for(own, pinned + std::min(disk, disk_.comfortable))),
      .host = store_->share_for(own, store_->pool().cap()),
      .slack_share = 1.0 / 14,  // also for the allocator's gaps
      .pinned = so_far,
      .pinned_free = so_far - store_->pool().in_use()};
}

Bytes HostTier::pinned_so_far() const {
  const Bytes size = std::max(store_->pool().held(), kPinnedAtOnce);
  return size + store_->largest_piece() > store_->pool().cap() ? kUnlimited : size;
}

void HostTier::advance(Seconds seconds) {
  link_.advance(seconds);
  pinner_.advance(link_.clock());
}

Seconds HostTier::end_step(const Trace& /*trace*/, bool /*cold*/) {
  link_.end_step();
  return 0;
}

Machine HostTier::machine() const {
  Machine machine;
  machine.write_speed = link_.speed().out;
  machine.read_speed = link_.speed().in;
  machine.latency = link_.speed().latency;
  // A copy engine takes nothing from computing. These stand for the host's time to queue the work,
  // which shows when thousands of small storages move at a step's start or end.
  machine.cost_per_transfer = 25e-6;
  machine.cost_per_byte = 0;
  machine.cost_per_drop = 10e-6;  // mostly its two digests
  machine.pin_speed = link_.speed().pin;
  machine.margin = 200e-6;
  machine.trust = 0.9;
  machine.disk_write_speed = store_->written().speed_or(machine.disk_write_speed);
  machine.disk_read_speed = store_->read().speed_or(machine.disk_write_speed);
  machine.disk_bandwidth = Throttle::sustained(disk_.caps.bandwidth);
  return machine;
}

Tier::Accounts HostTier::accounts() {
  store_->reap();
  return {.written = link_.client().written,
          .host_written = link_.outbound().bytes,
          .copies = link_.outbound().transfers + link_.inbound().transfers,
          .spilled = store_->file() != nullptr ? store_->file()->in_use() : 0,
          .host = store_->pool().held() + store_->pageable(),
          .pageable = store_->pool().pageable() + store_->pageable()};
}

}  // namespace ebbtide
