#include "plan/lower_tiers.h"

#include <cmath>

namespace ebbtide {

Seconds LowerTiers::Link::carry(Seconds& queue, Bytes size, double speed, Seconds now) {
  const Seconds start = std::max(queue, now);
  queue = start + machine.latency + static_cast<double>(size) / speed;
  if (size > 0 && !duplex) {
    cap_free = std::max(cap_free, start) + static_cast<double>(size) / machine.bandwidth;
    queue = std::max(queue, cap_free + machine.latency);
  }
  return queue;
}

LowerTiers::LowerTiers(const Trace& trace, const Limits& limits, bool has_disk_swaps)
    : trace_(trace),
      has_disk_behind_host_(limits.has_disk_behind_host()),
      staging_(has_disk_swaps ? limits.staging() : 0),
      capacity_(has_disk_behind_host_ ? limits.host - staging_ : kUnlimited),
      top_{limits.machine, limits.machine.steady() && std::isinf(limits.machine.bandwidth)},
      disk_link_{limits.machine.disk_link(), std::isinf(limits.machine.disk_bandwidth)},
      copies_(trace.slots.size()) {}

void LowerTiers::preload(SlotIndex slot, bool to_disk) {
  if (to_disk || on_host_ + size(slot) > capacity_) {
    copies_[slot] = {.tier = Tier::kDisk};
  } else {
    keep_on_host(slot);
  }
}

Seconds LowerTiers::store(SlotIndex slot, bool to_disk, Seconds now) {
  if (has_copy(slot)) return top_.write(0, now);
  const Seconds start = std::max(top_.write_free, now);
  if (!to_disk && size(slot) <= capacity_) {
    const Seconds room = make_host_room(size(slot), start);
    keep_on_host(slot);
    return top_.write(size(slot), room);
  }
  // The hops overlap. The last piece leaves the top tier once the disk is no further behind than
  // the staging holds, and the writes queued after it wait for that too.
  top_.write(size(slot), start);
  const Seconds whole = write_to_disk(slot, start);
  top_.write_free = std::max(top_.write_free, whole - disk_link_.machine.write_time(staging_));
  copies_[slot].whole = disk_link_.write_free = std::max(whole, top_.write_free);
  return top_.write_free;
}

Seconds LowerTiers::load(SlotIndex slot, Seconds now) {
  top_.read(size(slot), now);
  if (copies_[slot].tier == Tier::kDisk) {
    const Seconds read = disk_link_.read(size(slot), std::max(now, copies_[slot].whole));
    top_.read_free = std::max(top_.read_free, read + top_.machine.latency);
    disk_read_ += size(slot);
  }
  return top_.read_free;
}

void LowerTiers::discard(SlotIndex slot) {
  if (copies_[slot].tier == Tier::kHost) on_host_ -= size(slot);
  copies_[slot] = {};
}

void LowerTiers::keep_on_host(SlotIndex slot) {
  copies_[slot] = {.tier = Tier::kHost, .arrival = ++arrived_};
  on_host_ += size(slot);
  host_peak_ = std::max(host_peak_, on_host_);
  if (has_disk_behind_host_) arrivals_.emplace_back(slot, arrived_);
}

Seconds LowerTiers::write_to_disk(SlotIndex slot, Seconds now) {
  discard(slot);
  copies_[slot] = {.tier = Tier::kDisk, .whole = disk_link_.write(size(slot), now)};
  disk_written_ += size(slot);
  return copies_[slot].whole;
}

Seconds LowerTiers::make_host_room(Bytes bytes, Seconds now) {
  for (; on_host_ + bytes > capacity_; arrivals_.pop_front()) {
    const auto [slot, arrival] = arrivals_.front();
    if (copies_[slot].arrival == arrival) now = write_to_disk(slot, now);
  }
  return now;
}

}  // namespace ebbtide
