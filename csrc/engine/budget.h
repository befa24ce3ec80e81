#pragma once

#include "engine/operation.h"
#include "engine/storage_table.h"

namespace ebbtide {

// Turns a budget for the whole top tier into a limit on resident storages, by measuring the rest:
//
//   limit = budget - headroom - overhead - what is set aside for running operators
class Budget {
 public:
  // `storage_cap` is a second limit, on the storages that the session counts.
  Budget(Bytes total, Bytes storage_cap, const StorageTable& storages)
      : storages_(storages), total_(total), storage_cap_(storage_cap) {}
  virtual ~Budget() = default;

  virtual void measure() = 0;
  virtual void measure_if_stale() = 0;
  // Measures, and learns from the step. `planned` says that it followed a plan throughout.
  virtual void end_step(bool planned) = 0;
  // Forgets the peaks so far.
  virtual void restart() = 0;
  // The tier's highest use since the last call.
  virtual Bytes take_peak() = 0;
  // The tier's use when it was last measured.
  virtual Bytes reserved() const = 0;
  virtual Bytes headroom() const = 0;
  // By how much the overhead is less than a new process's, because unused code has left.
  virtual Bytes released_code() const { return 0; }
  // The budget to suggest where `enough` would just have done, in whole MiB.
  virtual Bytes with_margin(Bytes enough) const = 0;

  struct Words {
    const char* tier;
    const char* below;
    const char* whole;          // what it is a budget for
    const char* overhead;       // what that holds besides large storages
    const char* out_of_memory;  // torch's own words, by which batch-size finders know the error
    // What binds before the budget does, if anything, and what to do about it.
    const char* obstacle = nullptr;
    const char* remedy = nullptr;
  };
  virtual Words words() const = 0;
  // Turns the sizes of what the framework leaves alone into what they take of the tier.
  virtual void recount(BytesByReason& /*left_alone*/, Framework& /*framework*/) {}
  // For a refusal: sentences on what lies behind the bytes that cannot be moved, each after a
  // space.
  virtual std::string explain(const BytesByReason& /*stuck*/) const { return {}; }

  Bytes total() const { return total_; }
  Bytes storage_cap() const { return storage_cap_; }
  Bytes limit() const { return capped(room_ - set_aside_); }
  Bytes overhead() const { return overhead_; }
  // The lowest limit since the last call. A trace has what was set aside as its operators' scratch.
  Bytes take_lowest_limit() { return std::exchange(lowest_limit_, capped(room_)); }

 protected:
  const StorageTable& storages() const { return storages_; }
  void update(Bytes overhead, Bytes room, Bytes set_aside = 0) {
    overhead_ = overhead;
    room_ = room;
    set_aside_ = set_aside;
    lowest_limit_ = std::min(lowest_limit_, capped(room));
  }

 private:
  Bytes capped(Bytes room) const { return std::min(room, storage_cap_ + storages_.outside()); }

  const StorageTable& storages_;
  const Bytes total_;
  const Bytes storage_cap_;
  Bytes overhead_ = 0;
  Bytes room_ = 0;
  Bytes set_aside_ = 0;
  Bytes lowest_limit_ = 0;
};

}  // namespace ebbtide
