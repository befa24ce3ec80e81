#pragma once

#include "backends/cpu/foreign_census.h"
#include "backends/cpu/pages/page_block.h"
#include "backends/cpu/scratch_book.h"
#include "base/errors.h"
#include "engine/budget.h"
#include "os/process_memory.h"

namespace ebbtide {

// A budget for the whole process. Its overhead is the resident set less the arena's pages, and it
// keeps the arena's cap at the limit.
//
// RLIMIT_DATA, if set, is a second budget, on writable private mappings.
class RamBudget final : public Budget {
 public:
  RamBudget(const SessionOptions& options, const StorageTable& storages, Memory& memory)
      : Budget(BudgetModel::Kind::kRam, options, storages),
        arena_(memory.arena),
        views_(memory.views),
        files_(memory.files),
        threads_(options.threads),
        binds_whole_process_(!options.placeholder && !options.only_its_own),
        process_(options.placeholder ? nullptr : std::make_unique<ProcessMemory>()),
        census_(memory.files) {}

  void measure() override;
  // It is due sooner when the storages are near the limit.
  void measure_if_stale() override;
  void measure_fully() override;
  void release_overhead() override;
  void end_step(bool /*planned*/) override;
  void restart() override;
  Bytes take_peak() override;
  Words words() const override;
  void recount(BytesByReason& left_alone, Framework& framework) override;
  std::string explain(const BytesByReason& stuck) const override;

  BytesByReason break_down(Bytes overhead) const override;

  const ProcessMemory& process() const { return *process_; }
  Bytes anonymous_overhead() const { return measured_overhead_ - unclaimed_; }
  // False for a session that counts only its own storages, and for none.
  bool binds_whole_process() const { return binds_whole_process_; }
  // Frees idle pages, until the next measurement, for that much memory that is not the arena's.
  void shrink_arena_for(Bytes size) { arena_.set_cap(process_ ? limit() - size : 0); }

  // What a library may allocate for itself in an operator of that size, beyond the headroom.
  Bytes buffers_for(Bytes need) const;
  // Keeps idle pages from filling that much of the limit, until the step ends.
  void leave_free(Bytes size);
  // Most of the resident code ran once, at import. This gives its room to storages: the first time
  // that much is out of RAM, and whenever an operator would be refused. Returns whether it did.
  bool release_code(bool or_refuse);
  void trim_heap();
  // The clean pages of the program's mapped files: if they have grown near the budget, or now.
  void relieve_files();
  void release_files();
  // For the watchdog, once it has evicted what it can. If that falls short, it frees what has
  // grown since the last time, such as the code of new imports.
  void release_if_short();
  // By how much the overhead has risen above its lowest in this step.
  Bytes growth_in_step() const { return overhead() - lowest_overhead_; }

  // An operator's scratch from malloc, from its first call of `running` to `end_scratch`. That
  // returns how much of it the heap has kept.
  ScratchBook::Running& running(const Operation& operation);
  void set_aside(const Operation& operation, Bytes size);
  Bytes end_scratch(const Operation& operation);
  bool watches_scratch() const { return scratch_.watches(); }

  // Under RLIMIT_AS.
  bool has_addresses_for(Bytes size) const;
  BudgetError lack_of_addresses(const Operation& operation, Bytes size) const;

 private:
  MemoryUse without_files(MemoryUse use, Bytes held);
  Bytes needed_headroom() const;
  void set_limit();

  PageArena& arena_;
  SpillViews& views_;
  MappedFiles& files_;
  const int threads_;
  const bool binds_whole_process_;
  const std::unique_ptr<ProcessMemory> process_;  // null for a placeholder, which measures nothing
  ForeignCensus census_;
  ScratchBook scratch_;
  Seconds measured_at_ = 0;
  MemoryUse use_;
  Bytes measured_overhead_ = 0;  // with the scratch that running operators have taken
  Bytes unclaimed_ = 0;          // the part of that which maps files
  Bytes lowest_overhead_ = 0;
  std::optional<Bytes> heap_at_first_operator_;
  Bytes file_part_ = 0;  // these two are for `without_files`
  Bytes rest_when_parted_ = -kUnlimited;
  Bytes overhead_when_trimmed_ = 0;
  std::optional<Bytes> address_limit_;
  std::optional<Bytes> data_limit_;
  Bytes data_overhead_ = 0;
  bool bound_by_data_limit_ = false;
  Bytes peak_ = 0;
  Bytes high_water_mark_ = 0;
  Bytes surprise_ = 0;
  Bytes left_free_ = 0;
  std::optional<Bytes> unclaimed_with_code_;
  Bytes unclaimed_without_code_ = 0;  // after the last release
  Bytes released_code_ = 0;
  Bytes returning_code_ = 0;
};

}  // namespace ebbtide
