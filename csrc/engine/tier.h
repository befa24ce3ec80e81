#pragma once

#include "disk/spill_file.h"
#include "engine/storage_table.h"
#include "plan/plan.h"

namespace ebbtide {

struct DiskOptions {
  std::string folder;
  DiskCaps caps{};  // with no space, there is no file
  // What the disk is thought to have free. Past it, a storage is swapped only if it cannot be
  // dropped.
  Bytes comfortable = kUnlimited;
  bool busy_cores = true;  // whether a transfer's processor time is taken from computing

  std::shared_ptr<SpillFile> open() const {
    return caps.space > 0 ? std::make_shared<SpillFile>(folder, caps) : nullptr;
  }
};

// All that lies below the top tier: how much room it has, and how fast it has been.
class Tier {
 public:
  struct Accounts {
    Bytes written = 0;       // to disk, ever
    Bytes host_written = 0;  // from a device, ever
    std::int64_t copies = 0;
    Bytes spilled = 0;  // on disk, now
    Bytes host = 0;
    Bytes pageable = 0;  // the part of `host` that could not be pinned
  };

  virtual ~Tier() = default;

  virtual Link& link() = 0;
  virtual Bytes cap() const = 0;
  // What a plan may count on.
  virtual Bytes space() const = 0;
  // The part of that which is host memory, if a disk may lie beyond it.
  virtual Bytes host() const { return kUnlimited; }
  // Whether the storage's write may find space. Copies of resident storages make way for it.
  virtual bool make_room(const Storage& storage, StorageTable& storages) const = 0;

  // The bytes that keep the link busy. With no plan, more are not worth having on their way.
  virtual Bytes window() const = 0;
  virtual Machine machine() const = 0;
  // How long the disk has been busy, if that slows operators down.
  virtual Seconds io_seconds() const { return 0; }
  // Returns the time that transfers took from the step's operators. A `cold` step teaches nothing.
  virtual Seconds end_step(const Trace& /*trace*/, bool /*cold*/) { return 0; }
  virtual Accounts accounts() = 0;
};

}  // namespace ebbtide
