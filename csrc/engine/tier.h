#pragma once

#include "disk/spill_file.h"
#include "engine/storage.h"
#include "os/work_queue.h"
#include "plan/plan.h"

namespace ebbtide {

class StorageTable;

struct DiskOptions {
  std::string folder;
  DiskCaps caps{};  // with no space, there is no file
  // What the disk is thought to have free. Past it, a storage is swapped only if it cannot be
  // dropped.
  Bytes comfortable = kUnlimited;
  bool busy_cores = true;  // whether a transfer's processor time is taken from computing
  // For tests: the speeds to plan with, in place of measured ones.
  std::optional<Machine> assumed{};

  std::shared_ptr<SpillFile> open() const {
    return caps.space > 0 ? std::make_shared<SpillFile>(folder, caps) : nullptr;
  }
};

// Where swapped storages go: the disk below RAM, or the host and then the disk below a device.
class Tier {
 public:
  struct Destination {
    bool to_disk = false;  // it should go on from the host to the disk
    bool routed = false;   // by the storage's Route
    // The size of this storage and of those that follow it at once to share its copy, or 0.
    Bytes pack = 0;
  };

  struct Capacity {
    Bytes cap = 0;
    Bytes space = 0;          // what a plan may count on
    Bytes host = kUnlimited;  // the part of that which is host memory, if a disk may lie beyond it
    // The bytes that keep the link busy. With no plan, more are not worth having on their way.
    Bytes window = kUnlimited;
    // How much of the top tier is worth keeping free in a step with no plan.
    double slack_share = 0;
    Bytes most_slack = kUnlimited;
    // The part of the host that needs no more pinning, and how much of that is free.
    Bytes pinned = kUnlimited;
    Bytes pinned_free = kUnlimited;

    Bytes slack(Bytes limit) const {
      return std::min(static_cast<Bytes>(slack_share * static_cast<double>(limit)), most_slack);
    }
  };

  struct Accounts {
    Bytes written = 0;       // to disk, ever
    Bytes host_written = 0;  // from a device, ever
    std::int64_t copies = 0;
    Bytes spilled = 0;  // on disk, now
    Bytes host = 0;
    Bytes pageable = 0;  // the part of `host` that could not be pinned
  };

  // The storage's block belongs to the tier until the completion is done. Only then do its bytes in
  // the top tier count as free.
  virtual CompletionPtr swap_out(const Storage& storage, Destination destination) = 0;
  virtual CompletionPtr swap_in(const Storage& storage, WorkQueue::Urgency urgency) = 0;
  // Whether the storage's write may find space. Copies of resident storages make way for it.
  virtual bool make_room(const Storage& storage, StorageTable& storages) = 0;

  // Whether its load would find a free block now, where the top tier may be fragmented.
  virtual bool has_place_for(const Storage& /*storage*/) { return true; }
  virtual Capacity capacity() const = 0;
  virtual Machine machine() const = 0;
  virtual Accounts accounts() = 0;

  // A plan wants that much of the host, which may be pinned ahead of need.
  virtual void expect(Bytes /*size*/) {}
  // Where the program's work has got to.
  virtual Seconds clock() const { return now(); }
  // How long computing has waited since the last call, where the waiting thread did not.
  virtual Seconds take_stall() { return 0; }
  // How long the disk has been busy, if that slows operators down.
  virtual Seconds io_seconds() const { return 0; }
  // Returns the time that transfers took from the step's operators. A `cold` step teaches nothing.
  virtual Seconds end_step(const Trace& /*trace*/, bool /*cold*/) { return 0; }

 protected:
  ~Tier() = default;
};

}  // namespace ebbtide
