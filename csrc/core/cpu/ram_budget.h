#pragma once

#include "memory/page_arena.h"
#include "memory/process_memory.h"
#include "runtime/budget.h"

namespace ebbtide {

// A budget for the whole process. Its overhead is the resident set less the arena's pages, and it
// keeps the arena's cap at the limit.
//
// RLIMIT_DATA, if set, is a second budget, on writable private mappings.
class RamBudget final : public Budget {
 public:
  RamBudget(Bytes total, Bytes storage_cap, const Residency& residency, PageArena& arena,
            int threads)
      : Budget(total, storage_cap, residency), arena_(arena), threads_(threads) {}

  void measure() override;
  // It is due sooner when the storages are near the limit.
  void measure_if_stale() override;
  void end_step(bool /*planned*/) override;
  void restart() override;
  Bytes take_peak() override;
  Bytes reserved() const override { return resident_; }
  Bytes headroom() const override;
  Bytes released_code() const override { return released_code_; }
  Bytes with_margin(Bytes enough) const override;
  Words words() const override;

  // What a library may allocate for itself in an operator of that size, beyond the headroom.
  Bytes buffers_for(Bytes need) const;
  // Keeps idle pages from filling that much of the limit, until the step ends.
  void leave_free(Bytes size);
  // Most of the resident code ran once, at import. This gives its room to storages, once: when much
  // is out of RAM, or when an operator would be refused. Returns whether it did.
  bool release_code(bool or_refuse);

 private:
  PageArena& arena_;
  const int threads_;
  ProcessMemory process_;
  Seconds measured_at_ = 0;
  Bytes data_overhead_ = 0;
  bool bound_by_data_limit_ = false;
  Bytes resident_ = 0;
  Bytes peak_ = 0;
  Bytes high_water_mark_ = 0;
  Bytes surprise_ = 0;
  Bytes left_free_ = 0;
  std::optional<Bytes> file_backed_with_code_;
  Bytes released_code_ = 0;
  Bytes returning_code_ = 0;
};

}  // namespace ebbtide
