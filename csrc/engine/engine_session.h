#pragma once

#include <thread>
#include <unordered_set>

#include "engine/evictor.h"
#include "engine/hints/spare_budget.h"
#include "engine/operation.h"
#include "engine/prover.h"
#include "engine/steps/known_origins.h"
#include "engine/steps/step_record.h"
#include "plan/row_blocks.h"
#include "trace/loop_finder.h"

namespace ebbtide {

// What one engine keeps for one session: its steps, plans and statistics. The storages belong to
// the engine, and outlive it. Not thread-safe: the engine's lock covers it.
class EngineSession {
 public:
  // The parts of an engine that a session works with.
  struct Parts {
    Backend& backend;
    Framework& framework;
    StorageTable& storages;
    Clock clock;
  };

  EngineSession(const SessionOptions& options, const Parts& parts, Budget& budget, Tier& tier);

  Budget& budget() const { return budget_; }
  // What is left for one operator, if all else that can move is evicted.
  Bytes room() const { return budget_.limit() - storages_.unmovable_bytes(); }
  StepTracker& tracker() { return tracker_; }
  Tier& tier() const { return tier_; }
  StorageTable& storages() const { return storages_; }
  bool is_placeholder() const { return placeholder_; }
  bool counts_only_its_own() const { return only_its_own_; }
  bool recomputes() const { return recompute_; }
  Bytes min_size() const { return min_size_; }
  // False while the step follows a plan that only swaps, and the lower tiers would take any
  // surprise.
  bool may_drop() const;
  bool has_evicted() const {
    return earlier_.dropped_bytes + step_.dropped_bytes + earlier_.rescues + step_.rescues > 0;
  }
  Evictor& evictor() { return evictor_; }
  StepTimeline& timeline() { return timeline_; }
  SpareBudget& spare_budget() { return spare_budget_; }
  Prover& prover() { return prover_; }
  std::int64_t clock() { return tracker_.recorder().clock(); }
  // Stops during stalls and replays.
  Seconds work_clock() const {
    return now_() - paused_ - step_.stall_seconds - step_.replay_seconds;
  }
  void count_replay(Seconds seconds) { step_.replay_seconds += seconds; }
  // For time that no later step will spend, such as a proof's.
  void leave_out(Seconds seconds) { paused_ += std::max(seconds, 0.0); }
  // How long it has run.
  Seconds seconds_of(const Operation& operation) const;

  // Returns the step's serial number.
  std::uint64_t count_sliced(Bytes size);
  void note_made_whole(Storage& deferred);
  // Before a row-wise operator with that key. `result` is its size if it is in a graph, or else 0.
  void guess_deferral(Hash key, Bytes result);
  // The smallest result that should be deferred, for operators with that key.
  Bytes defers(Hash key) const;

  // Takes over the storages from another session, or from none.
  void connect();

  // Between these, the budget's peak is watched.
  void start_watching();
  void stop_watching();
  bool watching() const { return watching_; }

  // Tracing. Only the thread that entered, or last ended a step, is traced, with its backward
  // passes.
  void train_on_this_thread() { trainer_ = std::this_thread::get_id(); }
  // For a session with several devices, each of which may be driven by a thread of its own.
  void train_on_any_thread() { any_thread_trains_ = true; }
  void trace_begin(Operation& operation, std::span<Storage* const> arguments,
                   std::span<const Operand> operands);
  // The next operator of that kind could run in blocks, and has that key.
  void expect_row_wise(Hash kind, Hash key) { row_wise_ = {kind, key}; }
  void trace_end(const Operation& operation, std::span<Storage* const> created);
  // For an operator outside a backward pass: false if no earlier step tells where it comes from.
  bool trace_known_origin(const Operation& operation, std::int64_t node);
  // `lasting` says that later steps may reuse it.
  void trace_origin(const Operation& operation, const Origin& origin, bool lasting);
  void trace_droppable(const Storage& storage);
  void trace_policy(const Storage& storage, SavePolicy policy);
  void trace_free(const Storage& storage);
  std::int64_t ended_steps() const { return earlier_.steps; }
  bool between_steps() const { return !step_started_; }
  bool step_has_operators() { return !tracker_.recorder().trace().ops.empty(); }
  // Whether a loop without gradients was cut since the last step, and nothing has trained since.
  bool in_inferred_loop() const { return in_loop_; }
  void forget_loops();
  // The last two are planned, and count in the totals. They are recorded, and are the last step,
  // only for want of a real one.
  enum class Ending {
    kStep,
    kInferred,  // a pass of a loop without gradients
    kRest,      // what a block does after its last step
  };
  void end_step(Ending ending = Ending::kStep);
  std::shared_ptr<const StepRecord> record() const { return record_; }

  Stats stats();
  // The structure and limits of the recorded step, if it has no plan.
  std::optional<std::pair<Hash, Limits>> unplanned_step();
  BytesByReason unmanaged() const;

 private:
  void start_step();
  void cut_loops(const Operation& operation, std::span<Storage* const> arguments,
                 std::span<const Operand> operands);
  // Fills in what the record can say so far.
  void finish_trace(StepRecord* record = nullptr, bool inferred = false);
  void end_timeline_operator();
  void collect();
  void count_plans();

  StorageTable& storages_;
  Framework& framework_;
  const bool recompute_;
  const bool only_its_own_;
  const bool placeholder_;
  const bool plans_itself_;
  const Bytes min_size_;
  const Clock now_;
  Tier& tier_;
  Budget& budget_;
  StepTimeline timeline_;
  KnownOrigins origins_;
  std::optional<LoopFinder> loops_;  // since the last operator of a graph
  StepTracker tracker_;
  Evictor evictor_;
  SpareBudget spare_budget_;
  Prover prover_;
  Deferrals deferrals_;
  std::unordered_set<Hash> first_keys_;  // met in the first step
  std::pair<Hash, Hash> row_wise_;

  bool watching_ = false;
  std::thread::id trainer_;
  bool any_thread_trains_ = false;
  std::uint64_t step_serial_ = 0;  // set by `connect`
  bool step_started_ = false;
  bool op_open_ = false;
  Hash opaque_region_ = 0;
  Seconds paused_ = 0;       // the work clock, in all ended steps and in proofs
  Seconds last_op_end_ = 0;  // on the work clock
  Seconds last_op_wall_ = 0;
  Seconds last_op_io_ = 0;
  std::vector<std::shared_ptr<Timing>> timings_;  // for each operator, if any has one
  std::optional<Prediction> prediction_;
  Bytes largest_need_ = 0;  // of one operator, with the storages that cannot be moved
  bool step_was_cut_ = false;
  bool in_loop_ = false;
  bool in_training_ = false;  // a graph was made since the last real step
  std::shared_ptr<const StepRecord> record_;
  Counters step_;
  Counters last_step_;
  Counters earlier_;  // all ended steps
};

}  // namespace ebbtide
