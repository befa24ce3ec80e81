#pragma once

#include "backends/device/device.h"
#include "engine/budget.h"

namespace ebbtide {

// A budget for what a device's allocator reserves. Its overhead is the rest of what is allocated,
// at its highest in this step and the last, so that the limit stands still while steps repeat. Its
// headroom is for the gaps between blocks. It grows while the allocator finds too little, and
// shrinks again after some steps in which it found enough.
class DeviceBudget final : public Budget {
 public:
  // While `kernels` run, their scratch and results are allocated too, but are no lasting overhead.
  DeviceBudget(const SessionOptions& options, const StorageTable& storages, Device& device,
               const int& kernels);

  void measure() override;
  // By a count of operators, not by time, for the same reason.
  void measure_if_stale() override;
  // It also asks what other processes have left.
  void measure_fully() override;
  void end_step(bool planned) override;
  void restart() override;
  Bytes take_peak() override;
  Words words() const override;
  BytesByReason break_down(Bytes overhead) const override;
  // For a budget that can grow, once the allocator has reserved more.
  void grow_to_reserved();

  const DeviceMemory& memory() const { return memory_; }
  // The most that was reserved for small blocks.
  Bytes most_small() const { return most_small_; }
  // Whether the allocator met its cap in the last step. True once.
  bool take_cramped() { return std::exchange(cramped_, false); }
  // An operator has had to wait for a free block, although it was within the limit.
  void note_lacked_hole() { ++lacked_holes_; }
  // The allocator has failed once for a cause that is gone, and that headroom does not cure.
  void excuse_failure() { ++excused_; }
  void reset_headroom();
  // Once storages that it has seen as overhead have been taken over.
  void reset_overhead() { most_in_step_ = 0; }

 private:
  void adjust_headroom(std::int64_t retries, std::int64_t failures);

  Device& device_;
  const int& kernels_;
  DeviceMemory memory_;
  Bytes ceiling_;
  double gaps_;                          // the headroom, as a share of the ceiling
  int easy_steps_ = 0;                   // in a row
  int patience_ = 8;                     // that many come before it shrinks
  bool shrunk_ = false;                  // since it last grew
  std::int64_t retries_when_grown_ = 0;  // if it grew for those alone, after the last planned step
  bool retries_persist_ = false;         // more headroom has once left them as many
  Bytes most_in_step_ = 0;
  Bytes most_in_last_step_ = 0;
  std::int64_t retries_before_;
  std::int64_t failures_before_;
  int lacked_holes_ = 0;  // in this step
  int excused_ = 0;       // likewise
  bool cramped_ = false;
  Bytes most_small_ = 0;
  int calls_ = 0;
  Bytes peak_ = 0;
  Bytes record_ = 0;
};

}  // namespace ebbtide
