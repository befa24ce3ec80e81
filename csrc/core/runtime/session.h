#pragma once

#include <thread>

#include "runtime/mover.h"
#include "runtime/operation.h"
#include "transfer/disk_link.h"

namespace ebbtide {

struct SessionOptions {
  Bytes budget = 0;
  std::string spill_folder;
  int threads = 1;                                        // that compute
  Bytes storage_cap = std::numeric_limits<Bytes>::max();  // on resident storages alone
};

// One budget with all that is learnt under it: its spill file, steps, plans and statistics. The
// storages belong to the runtime, and outlive it. Not thread-safe: the runtime's lock covers it.
class Session {
 public:
  Session(const SessionOptions& options, Residency& residency, Memory& memory,
          Framework& framework);

  const Budget& budget() const { return budget_; }
  const Schedule& schedule() const { return schedule_; }
  const std::shared_ptr<SpillFile>& file() const { return file_; }
  Mover& mover() { return mover_; }
  std::int64_t clock() { return schedule_.recorder().clock(); }

  // Takes over the storages from another session, or from none.
  void connect();
  // Brings the limit and the arena's cap up to date.
  void measure();
  void measure_if_stale();

  // Between these, the budget's peak is watched.
  void start_watching();
  void stop_watching();
  bool watching() const { return watching_; }

  // Tracing. Only the thread that entered, or last ended a step, is traced.
  void train_on_this_thread() { trainer_ = std::this_thread::get_id(); }
  void trace_begin(Operation& operation, std::span<Storage* const> arguments,
                   std::span<const Operand> operands);
  void trace_end(const Operation& operation, std::span<Storage* const> created);
  void trace_free(const Storage& storage);
  bool between_steps() const { return !step_started_; }
  bool step_has_operators() { return !schedule_.recorder().trace().ops.empty(); }
  Bytes end_step();  // returns its peak

  Stats stats();
  BytesByReason unmanaged() const;

 private:
  void start_step();
  void finish_trace();
  void collect();
  Machine machine() const;

  Residency& residency_;
  Memory& memory_;
  Framework& framework_;
  std::shared_ptr<SpillFile> file_;
  DiskLink link_;
  Budget budget_;
  Schedule schedule_;
  Mover mover_;

  bool watching_ = false;
  std::thread::id trainer_;
  std::uint64_t step_serial_ = 0;  // set by `connect`
  bool step_started_ = false;
  Hash opaque_region_ = 0;
  Seconds last_op_end_ = 0;  // on a clock that stops during stalls
  Counters step_;
  Counters last_step_;
  Counters earlier_;  // all ended steps
};

}  // namespace ebbtide
