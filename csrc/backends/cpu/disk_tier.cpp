#include "backends/cpu/disk_tier.h"

namespace ebbtide {
namespace {

// With a core to spare, a transfer still interrupts the others, and shares their memory.
constexpr double kInterferenceWithIdleCores = 0.25;

constexpr Seconds kDistrustFor = 30;

}  // namespace

bool DiskTier::make_room(const Storage& storage, StorageTable& storages) {
  if (!file_) return false;
  if (cap() == kUnlimited || storage.block->has_clean_copy()) return true;
  // A write that is queued has no extent yet.
  const auto fits = [&] { return file_->taken() + storages.leaving() + storage.size() <= cap(); };
  if (storages.swapped() + storages.leaving() + storage.size() > cap()) return false;
  if (fits()) return true;
  for (auto other = storages.all().begin(); other != storages.all().end() && !fits(); ++other) {
    if (other->state == State::kResident) pages_.block_of(*other).prepare_write();
  }
  return fits();
}

Machine DiskTier::machine() const {
  if (options_.assumed) return *options_.assumed;
  Machine machine{.bandwidth = Throttle::sustained(options_.caps.bandwidth)};
  const Traffic out = link_.outbound();
  const Traffic in = link_.inbound();
  machine.write_speed = out.speed_or(machine.write_speed);
  machine.read_speed = in.speed_or(machine.write_speed);
  if (out.bytes + in.bytes >= Traffic::kLeastMeasured) {
    const auto transfers = static_cast<double>(out.transfers + in.transfers);
    const Seconds all = interference_seconds();
    machine.cost_per_transfer = std::min(machine.cost_per_transfer, all / transfers / 2);
    machine.cost_per_byte =
        (all - machine.cost_per_transfer * transfers) / static_cast<double>(out.bytes + in.bytes);
  }
  return machine;
}

Seconds DiskTier::end_step(const Trace& trace, bool cold) {
  if (options_.assumed) return 0;
  const Seconds in_this_step = interference_seconds() - interference_before_;
  if (!cold) interference_.learn(trace);
  interference_before_ = interference_seconds();
  if (now() - failed_at_ > kDistrustFor) trust_again();
  return in_this_step;
}

Tier::Accounts DiskTier::accounts() {
  return {.written = link_.outbound().bytes,
          .copies = link_.copies().writes + link_.copies().reads,
          .spilled = file_ ? file_->in_use() : 0};
}

Seconds DiskTier::interference_seconds() const {
  const Seconds used = link_.outbound().processor_seconds + link_.inbound().processor_seconds;
  // Unlike the file's clock, these leave out most of the time that the process was stopped.
  const Seconds io = link_.outbound().seconds + link_.inbound().seconds;
  return (options_.busy_cores ? 1 : kInterferenceWithIdleCores) * used + interference_.share() * io;
}

}  // namespace ebbtide
