#pragma once

#include <deque>
#include <utility>

#include "plan/plan.h"

namespace ebbtide {

// The simulator's links and what lies beyond them: where each slot has a clean copy, and when a
// transfer that is asked for at `now` ends.
class LowerTiers {
 public:
  // `trace` must outlive it.
  LowerTiers(const Trace& trace, const Limits& limits, bool has_disk_swaps);

  bool has_copy(SlotIndex slot) const { return copies_[slot].tier != Tier::kNone; }

  // Gives the slot a copy from before the simulation.
  void preload(SlotIndex slot, bool to_disk);
  // Returns when the top tier's bytes are free. A clean copy stays where it is.
  Seconds store(SlotIndex slot, bool to_disk, Seconds now);
  Seconds load(SlotIndex slot, Seconds now);
  void discard(SlotIndex slot);

  Bytes host_peak() const { return host_peak_; }
  // Each counts from its last call.
  Bytes take_disk_written() { return std::exchange(disk_written_, 0); }
  Bytes take_disk_read() { return std::exchange(disk_read_, 0); }

 private:
  struct Link {
    Seconds write(Bytes size, Seconds now) {
      return carry(write_free, size, machine.write_speed, now);
    }
    Seconds read(Bytes size, Seconds now) {
      return carry(read_free, size, machine.read_speed, now);
    }
    Seconds carry(Seconds& queue, Bytes size, double speed, Seconds now);

    Machine machine;
    // Otherwise a transfer cannot end before all that were asked for earlier have started.
    bool duplex = false;
    Seconds write_free = 0;
    Seconds read_free = 0;
    Seconds cap_free = 0;
  };
  enum class Tier { kNone, kHost, kDisk };
  struct Copy {
    Tier tier = Tier::kNone;
    Seconds whole = 0;  // when its last byte reaches the disk
    int arrival = 0;    // on the host, counted
  };

  Bytes size(SlotIndex slot) const { return trace_.slots[slot].size(); }
  void keep_on_host(SlotIndex slot);
  Seconds write_to_disk(SlotIndex slot, Seconds now);
  // Spills the oldest copies until `bytes` fit, and returns when they do.
  Seconds make_host_room(Bytes bytes, Seconds now);

  const Trace& trace_;
  const bool has_disk_behind_host_;
  const Bytes staging_;
  const Bytes capacity_;  // of the host, less the staging
  Link top_;
  Link disk_link_;
  std::vector<Copy> copies_;
  std::deque<std::pair<SlotIndex, int>> arrivals_;  // oldest first; some have left since
  int arrived_ = 0;
  Bytes on_host_ = 0;
  Bytes host_peak_ = 0;
  Bytes disk_written_ = 0;
  Bytes disk_read_ = 0;
};

}  // namespace ebbtide
