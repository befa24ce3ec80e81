#pragma once

#include "plan/plan.h"
#include "runtime/residency.h"
#include "trace/timing.h"
#include "transfer/disk_link.h"

namespace ebbtide {

struct DiskOptions {
  std::string folder;
  DiskCaps caps{};  // with no space, there is no file
  // What the disk is thought to have free. Past it, a storage is swapped only if it cannot be
  // dropped.
  Bytes comfortable = kUnlimited;
  bool busy_cores = true;  // whether a transfer's processor time is taken from computing
};

// The tier below RAM: how much room it has, and how fast it has been.
class DiskTier {
 public:
  explicit DiskTier(const DiskOptions& options);

  SpillFile* file() const { return file_.get(); }  // null with no disk
  const std::shared_ptr<SpillFile>& shared_file() const { return file_; }
  Link& link() { return link_; }

  Bytes space() const { return std::min(options_.caps.space, options_.comfortable); }
  Bytes cap() const { return options_.caps.space; }
  // Whether the storage's write will find space. Copies of resident storages make way for it.
  bool make_room(const Storage& storage, Residency& residency) const;

  Machine machine() const;
  // The time that all transfers so far have taken from computing.
  Seconds stolen() const;
  Seconds io_seconds() const { return file_ ? file_->io_seconds() : 0; }
  Interference& interference() { return interference_; }

 private:
  const DiskOptions options_;
  std::shared_ptr<SpillFile> file_;
  DiskLink link_;
  Interference interference_;
};

}  // namespace ebbtide
