#pragma once

#include <atomic>
#include <functional>

#include "engine/engine_session.h"
#include "engine/hints/manual_swapper.h"
#include "engine/op_coordinator.h"
#include "engine/recompute/checkpoints.h"
#include "engine/recompute/recipe_recorder.h"
#include "engine/rows/leaf_loader.h"
#include "engine/rows/slicer.h"

namespace ebbtide {

// What outlives sessions, and what a forked child inherits.
struct PersistentState {
  RecipeBook recipes;  // dies last: the storages' versions point into it
  StorageTable storages;
  std::vector<Storage*> retained;  // they belong to no tensor, and only replays need them
  Checkpoints checkpoints;
  ManualSwapper hints{storages};
  bool stock_kernels = true;  // no kernel that a replay may reach is the program's own
};

// One device's storages and its current session. The framework reports operators and frees, and the
// engine makes each operator's storages resident while it keeps their total within the budget.
class Engine final {
 public:
  // Smaller storages are left to the framework.
  static constexpr Bytes kSmallest = 64 * kKiB;

  enum class Phase {
    kNoSession,  // the session is a placeholder
    kStandby,    // it serves hints, or storages that a closed session left away
    kOpen,       // its block was left, and the budget binds only that block's backward passes
    kEntered,
  };

  // `placeholder` has the options SessionOptions::no_session.
  Engine(Backend& backend, Framework& framework, PersistentState& state,
         std::shared_ptr<EngineSession> placeholder, Clock clock);
  Engine(const Engine&) = delete;
  Engine& operator=(const Engine&) = delete;

  // For the framework. These are thread-safe. Every operation belongs to an OpScope.

  Phase phase() const { return phase_.load(std::memory_order_relaxed); }
  bool has_session() const { return phase() != Phase::kNoSession; }
  bool has_work() const { return has_work_.load(std::memory_order_relaxed); }
  bool recomputes() const { return recomputes_.load(std::memory_order_relaxed); }
  // No operator runs in blocks unless it has an argument or a result of this size.
  Bytes smallest_sliced() const { return smallest_sliced_.load(std::memory_order_relaxed); }

  // Makes the operands resident until the operation ends. Nested operators call it again.
  void use(Operation& operation, std::span<const Operand> operands);
  // Notes that the operands are tensors, without using them.
  void claim(std::span<const Operand> operands);
  enum class Freed { kNotOurs, kDone, kNowFreeIt };
  // `operation` is the one that the calling thread is in, if any.
  Freed on_free(const std::byte* data, Operation* operation) noexcept;

  // `end_step` and `leave` do nothing unless the session is the current one. Entering and closing
  // a session are the back end's job.
  void end_step(EngineSession& session);
  void leave(EngineSession& session);
  Stats stats(EngineSession& session);
  // For all else that is asked of a session or of the parts below.
  template <typename Function>
  auto with_lock(Function function) {
    const std::lock_guard held(lock_);
    return function();
  }

  // kNone if the storage cannot be moved, or there is no session.
  HintId add_hint(const Operand& operand, const SwapHint& hint);
  // Calls `function` with the ManualSwapper, and then sees to the storages whose hints have ended.
  template <typename Function>
  void with_hints(Function function) {
    const std::lock_guard held(lock_);
    function(hints());
    settle_ended_hints();
    ops_.note_activity();
  }
  // For a backward node that may run no operator that the engine sees.
  void reach(const Context& context);
  // Whether the budget has room to keep a result that the program would rather recompute.
  bool grant(Bytes size);

  // For tests: evicts every idle storage now. With `drop`, any that has a recipe is dropped.
  void push_out(bool drop);
  // For tests: throws std::logic_error if the engine's records contradict each other.
  void check_invariants();

  // For the back end and the engine's parts. These need the lock, and those that take an operation
  // may release it for a while.

  EngineLock& lock() { return lock_; }
  Backend& backend() { return backend_; }
  Framework& framework() { return framework_; }
  StorageTable& storages() { return state_.storages; }
  ManualSwapper& hints() { return state_.hints; }
  OpCoordinator& ops() { return ops_; }
  Recomputer& recomputer() { return recomputer_; }
  RecipeBook& recipes() { return state_.recipes; }
  Slicer& slicer() { return slicer_; }
  LeafLoader& leaves() { return leaves_; }
  EngineSession& session() { return *session_; }
  const std::shared_ptr<EngineSession>& shared_session() { return session_; }
  Evictor& evictor() { return session_->evictor(); }

  // `size` is what the block takes of the top tier.
  Storage& add(Block& block, Bytes size, os::Span bytes, State state);
  // For memory that the framework allocated before the engine saw it.
  void note_older_than_session(Storage& storage);
  // Finds or adopts the operand's storage, and ties it to the framework's object.
  Storage* resolve(const Operand& operand, bool whole = false);
  void begin(Operation& operation, std::span<Storage* const> arguments = {},
             std::span<const Operand> operands = {});
  // Throws if the operator was refused after all.
  void end(Operation& operation, std::span<const Operand> results = {},
           Recording* recording = nullptr);
  // Whether the budget binds a call from there.
  bool bind(const Context& context);
  // Evicts and waits until the operation's storages and `extra` bytes fit. False if they cannot.
  bool make_room(Operation& operation, Bytes extra);
  void start_loads(Operation& operation);
  void await_loads(Operation& operation);
  void unpin(Storage& storage);
  // Returns whether the framework must now free its memory.
  bool remove(Storage& storage);
  void settle_ended_hints() noexcept;

  void switch_to(std::shared_ptr<EngineSession> session, Phase phase);
  void set_phase(Phase phase);
  // Once the back end has evicted down to the current session's budget.
  void enter();
  // If the session is entered, `fit` must evict down to the new budget. If that throws, the old one
  // stays.
  void resize(EngineSession& session, const BudgetSize& size, const std::function<void()>& fit);
  // What the framework's tensors would take of the top tier with no engine, beyond what they do.
  Bytes bytes_away();
  // False while the program has replaced a built-in kernel. Then nothing is recorded or dropped.
  void set_stock_kernels(bool stock);

  // For a tensor that got wrong bytes where no operator could say so. The next one throws this.
  void fail_later(std::exception_ptr error);
  std::exception_ptr take_failure() { return std::exchange(failure_, nullptr); }

 private:
  Freed free(Storage& storage);
  void free_checkpoints(std::span<const StorageId> released);
  void refuse_without_heap(const Operation& operation);

  Backend& backend_;
  Framework& framework_;
  PersistentState& state_;
  EngineLock lock_;
  OpCoordinator ops_;
  Recomputer recomputer_;
  RecipeRecorder recipe_recorder_;
  Slicer slicer_{*this};
  LeafLoader leaves_{*this};
  std::shared_ptr<EngineSession> session_;  // never null
  std::atomic<Phase> phase_ = Phase::kNoSession;
  std::atomic<bool> has_work_ = false;
  std::atomic<bool> recomputes_ = false;
  std::atomic<Bytes> smallest_sliced_ = kUnlimited;
  bool stepped_in_block_ = false;  // since it was entered
  std::exception_ptr failure_;
};

}  // namespace ebbtide
