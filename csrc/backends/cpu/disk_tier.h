#pragma once

#include <cmath>

#include "backends/cpu/page_store.h"
#include "backends/cpu/pages/disk_link.h"
#include "engine/tier.h"
#include "trace/timing.h"

namespace ebbtide {

// The tier below RAM.
class DiskTier final : public Tier {
 public:
  DiskTier(const DiskOptions& options, const PageStore& pages)
      : options_(options), pages_(pages), file_(options.open()), link_(file_) {}

  const std::shared_ptr<SpillFile>& file() const { return file_; }  // null with no disk

  // After a failed write, the disk counts as that large, so that the rest is dropped or kept. That
  // lasts until the end of a step a while later, or until `trust_again`.
  void distrust_beyond(Bytes size) {
    working_ = size;
    failed_at_ = now();
  }
  bool trust_again() { return std::exchange(working_, kUnlimited) != kUnlimited; }
  bool throttled() const { return std::isfinite(options_.caps.bandwidth); }
  CompletionPtr swap_out(const Storage& storage, Destination /*destination*/) override {
    return link_.swap_out(pages_.block_of(storage));
  }
  CompletionPtr swap_in(const Storage& storage, WorkQueue::Urgency urgency) override {
    return link_.swap_in(pages_.block_of(storage), urgency);
  }
  bool make_room(const Storage& storage, StorageTable& storages) override;
  Capacity capacity() const override {
    // A drop takes no time, so only writes need a head start.
    return {.cap = cap(),
            .space = std::min(cap(), options_.comfortable),
            .window = 64 * kMiB,
            .slack_share = cap() > 0 ? 1.0 / 8 : 0,
            .most_slack = 128 * kMiB};
  }
  Machine machine() const override;
  Seconds io_seconds() const override { return file_ ? file_->io_seconds() : 0; }
  Seconds end_step(const Trace& trace, bool cold) override;
  Accounts accounts() override;

 private:
  Bytes cap() const { return std::min(options_.caps.space, working_); }
  // The time that all transfers so far have taken from computing.
  Seconds interference_seconds() const;

  const DiskOptions options_;
  const PageStore& pages_;
  std::shared_ptr<SpillFile> file_;
  DiskLink link_;
  Interference interference_;
  Seconds interference_before_ = 0;  // this step
  Bytes working_ = kUnlimited;
  Seconds failed_at_ = 0;
};

}  // namespace ebbtide
