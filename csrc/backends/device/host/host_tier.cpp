#include "backends/device/host/host_tier.h"

#include <bit>

namespace ebbtide {
namespace {

Bytes group_size(Bytes budget, Bytes most) {
  return round_down(std::clamp(budget / 32, 256 * kKiB, most), 64 * kKiB);
}

Bytes probe_size(Bytes budget) {
  return static_cast<Bytes>(std::bit_floor<std::uint64_t>(std::min(budget / 8, 16 * kMiB)));
}

}  // namespace

HostTier::HostTier(Device& device, const SessionOptions& options, bool tuned)
    : disk_(options.disk),
      host_(std::max(options.host_budget, HostStore::kLeastCap)),
      file_(disk_.open()),
      store_(std::make_shared<HostStore>(device, host_, file_, disk_.caps.space)),
      link_(device, store_, tuned ? group_size(options.budget, 4 * kMiB) : 0,
            tuned ? probe_size(options.budget) : 0, group_size(options.budget, 64 * kMiB)) {}

bool HostTier::make_room(const Storage& storage, StorageTable& storages) const {
  return storage.block->has_clean_copy() ||
         storages.swapped() + storages.leaving() + storage.size() <= cap();
}

Machine HostTier::machine() const {
  Machine machine;
  machine.write_speed = link_.speed().out;
  machine.read_speed = link_.speed().in;
  machine.latency = link_.speed().latency;
  // A copy engine takes nothing from computing. These stand for the host's time to queue the work.
  machine.cost_per_transfer = 5e-6;
  machine.cost_per_byte = 0;
  machine.cost_per_drop = 10e-6;  // mostly its two digests
  machine.margin = 200e-6;
  machine.trust = 0.9;
  machine.disk_write_speed = store_->written().speed_or(machine.disk_write_speed);
  machine.disk_read_speed = store_->read().speed_or(machine.disk_write_speed);
  machine.disk_bandwidth = Throttle::sustained(disk_.caps.bandwidth);
  return machine;
}

Tier::Accounts HostTier::accounts() {
  store_->reap();
  return {.written = store_->written().bytes,
          .host_written = link_.outbound().bytes,
          .copies = link_.outbound().transfers + link_.inbound().transfers,
          .spilled = file_ ? file_->in_use() : 0,
          .host = store_->pool().held(),
          .pageable = store_->pool().pageable()};
}

}  // namespace ebbtide
