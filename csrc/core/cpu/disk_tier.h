#pragma once

#include "runtime/tier.h"
#include "trace/timing.h"
#include "transfer/disk_link.h"

namespace ebbtide {

// The tier below RAM.
class DiskTier final : public Tier {
 public:
  explicit DiskTier(const DiskOptions& options)
      : options_(options), file_(options.open()), link_(file_) {}

  const std::shared_ptr<SpillFile>& file() const { return file_; }  // null with no disk

  Link& link() override { return link_; }
  Bytes cap() const override { return options_.caps.space; }
  Bytes space() const override { return std::min(options_.caps.space, options_.comfortable); }
  bool make_room(const Storage& storage, Residency& residency) const override;
  Bytes window() const override { return 64 * kMiB; }
  Machine machine() const override;
  Seconds io_seconds() const override { return file_ ? file_->io_seconds() : 0; }
  Seconds end_step(const Trace& trace, bool cold) override;
  Accounts accounts() override;

 private:
  // The time that all transfers so far have taken from computing.
  Seconds stolen() const;

  const DiskOptions options_;
  std::shared_ptr<SpillFile> file_;
  DiskLink link_;
  Interference interference_;
  Seconds stolen_before_ = 0;  // this step
};

}  // namespace ebbtide
