#pragma once

#include "memory/page_arena.h"
#include "memory/process_memory.h"

namespace ebbtide {

// Turns a budget for the whole process into a limit on resident storages, by measuring the rest:
//
//   limit = budget - headroom - (resident set - the arena's pages)
//
// RLIMIT_DATA, if set, is a second budget, on writable private mappings.
class Budget {
 public:
  Budget(Bytes total, Bytes storage_cap, int threads)
      : total_(total), storage_cap_(storage_cap), threads_(threads) {}

  // `settled` says that no transfer is in flight.
  void measure(const PageArena& arena, bool settled);
  // Whether `measure` is due. It is due sooner when `resident` is near the limit.
  bool stale(Bytes resident) const;
  // Forgets the peaks so far.
  void restart();

  Bytes total() const { return total_; }
  Bytes limit() const { return limit_; }
  Bytes overhead() const { return overhead_; }
  Bytes headroom() const;
  bool bound_by_data_limit() const { return bound_by_data_limit_; }

  // The lowest limit and the highest resident set since the last call of each.
  Bytes take_lowest_limit();
  Bytes take_peak();

 private:
  const Bytes total_;
  const Bytes storage_cap_;
  const int threads_;
  ProcessMemory process_;
  Seconds measured_at_ = 0;
  Bytes overhead_ = 0;
  Bytes data_overhead_ = 0;
  Bytes limit_ = 0;
  bool bound_by_data_limit_ = false;
  Bytes lowest_limit_ = 0;
  Bytes peak_ = 0;
  Bytes high_water_mark_ = 0;
  Bytes surprise_ = 0;
};

}  // namespace ebbtide
