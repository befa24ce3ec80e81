#pragma once

#include <algorithm>

#include "trace/trace.h"

namespace ebbtide {

// What the planner knows of the machine. Speeds are in bytes a second.
struct Machine {
  // The top link: from RAM to the disk, or from a device to the host.
  double write_speed = 1e9;
  double read_speed = 1e9;
  Seconds latency = 100e-6;                                    // of each transfer
  double bandwidth = std::numeric_limits<double>::infinity();  // of both directions together
  // Even a move that nothing waits for takes processor time and memory bandwidth, and interrupts
  // every core to change page tables.
  Seconds cost_per_transfer = 300e-6;
  Seconds cost_per_byte = 50e-12;
  Seconds cost_per_drop = 150e-6;
  // The link from the host to the disk, where there are three tiers.
  double disk_write_speed = 1e9;
  double disk_read_speed = 1e9;
  double disk_bandwidth = std::numeric_limits<double>::infinity();
  double pin_speed = 2e9;
  // Links and operators vary from step to step. So a load is timed to arrive `margin` early, over a
  // top link with only the share `trust` of its speed.
  Seconds margin = 0.01;
  double trust = 0.6;

  Seconds write_time(Bytes size) const { return time(size, write_speed); }
  Seconds read_time(Bytes size) const { return time(size, read_speed); }
  Seconds cost(Bytes size) const {
    return cost_per_transfer + cost_per_byte * static_cast<double>(size);
  }

  // That link, described as a top link is. It has a disk's latency, margin and trust.
  Machine disk_link() const {
    return {.write_speed = disk_write_speed,
            .read_speed = disk_read_speed,
            .bandwidth = disk_bandwidth};
  }
  // With each link at its trusted speed.
  Machine slowed() const {
    Machine slow = *this;
    slow.write_speed *= trust;
    slow.read_speed *= trust;
    slow.disk_write_speed *= disk_link().trust;
    slow.disk_read_speed *= disk_link().trust;
    return slow;
  }
  // Whether the top link keeps its speed well enough to be reserved to the full, as a bus does.
  bool steady() const { return trust >= 0.8; }

 private:
  Seconds time(Bytes size, double speed) const {
    return latency + static_cast<double>(size) / std::min(speed, bandwidth);
  }
};

// Evicting a storage that the program would rather keep counts as this many times as costly.
inline constexpr double kPriceOfPreference = 8;

struct Limits {
  Bytes memory = 0;         // on resident storages
  Bytes disk = kUnlimited;  // all the space below the top tier, the host's included
  Bytes host = kUnlimited;  // the middle tier; kUnlimited if there is only one lower tier
  bool recompute = true;
  Machine machine{};
  Bytes pinned = kUnlimited;  // the part of the host that is ready; see plan/interim.h

  bool has_disk_behind_host() const { return host < disk; }
  // The part of the host that swaps to disk pass through, in a plan that has any.
  Bytes staging() const { return host / 4; }
  // For storages that are swapped out.
  Bytes space() const { return has_disk_behind_host() ? std::max(host, disk - staging()) : disk; }
};

// One gap that a slot spends swapped out. A position p is the moment before operator p.
struct Swap {
  SlotIndex slot = 0;
  OpIndex out_at = 0;              // the write starts
  OpIndex in_at = kAfterStep;      // the load may start, if there is room
  OpIndex needed_at = kAfterStep;  // the next use, by a replay too; kAfterStep if there is none
  bool to_disk = false;            // the gap is spent on disk, and not on the host
};

// The slot is freed at a position, and rebuilt when an operator or a replay next needs it.
struct Drop {
  SlotIndex slot = 0;
  OpIndex at = 0;
};

// Gaps that it does not name are spent resident.
struct Plan {
  std::vector<Swap> swaps{};
  std::vector<Drop> drops{};

  bool empty() const { return swaps.empty() && drops.empty(); }
};

}  // namespace ebbtide
