#pragma once

#include <atomic>
#include <condition_variable>
#include <span>

#include "base/errors.h"
#include "engine/engine_session.h"
#include "engine/hints/manual_swapper.h"
#include "engine/recompute/recipes.h"

namespace ebbtide {

// The engine's front door for one top tier. The framework reports frees and operators; the runtime
// makes each operator's storages resident and keeps the total within the session's budget.
// CpuRuntime and DeviceRuntime add how storages come to be, and how to survive a shortage.
// Thread-safe.
//
// Its lock comes before any other in the engine. Transfer threads never take it and the watchdog
// only tries it, so it may be held while waiting for them. It is released while a replay runs, and
// one rebuild runs at a time.
class Runtime {
 public:
  // Smaller storages are left to the framework.
  static constexpr Bytes kSmallest = 64 * kKiB;

  Runtime(const Runtime&) = delete;
  Runtime& operator=(const Runtime&) = delete;
  virtual ~Runtime() = default;

  // Sessions (runtime_sessions.cpp). The last one entered stays current until it is closed.
  // `existing` are the storages made so far. Evicts down to the budget, or throws.
  void enter(const std::shared_ptr<EngineSession>& session, std::span<const Operand> existing);
  void leave(EngineSession& session);
  Bytes end_step(EngineSession& session);  // returns the step's peak
  // Brings back up to `room` bytes of storages. The rest stay valid where they are.
  virtual void close(EngineSession& session, Bytes room) = 0;
  // Orders need a session's tiers. With none current, this makes one that is never entered.
  virtual void stand_by(const SessionOptions& options) = 0;
  Stats stats(EngineSession& session);
  bool replaying(EngineSession& session);
  // The kind of step that ran last, if it has no plan.
  std::optional<std::pair<Trace, Limits>> unplanned_step(EngineSession& session);
  // Null until a step with operators has ended.
  std::shared_ptr<const StepRecord> last_record(EngineSession& session);
  void set_plan(EngineSession& session, Hash structure, Plan plan);

  // Operators and storages (runtime.cpp).
  bool has_work() const { return has_work_.load(std::memory_order_relaxed); }
  bool recomputes() const { return recomputes_.load(std::memory_order_relaxed); }
  enum class Released { kNotOurs, kDone, kNowFreeIt };
  Released release(const std::byte* data, Operation* operation) noexcept;
  // Makes the operands resident until `end`. Nested operators call it again.
  void use(Operation& operation, std::span<const Operand> operands);
  // Must follow once the operation has begun, however it went. Throws if it was refused.
  void end(Operation& operation, std::span<const Operand> results, Recording* recording = nullptr);
  // For an operation that has ended.
  void set_origin(const Operation& operation, const Origin& origin);
  // For a program that is being interrupted: withdraws or cuts short every transfer.
  void abandon_transfers();
  // Notes that the operands are tensors, without using them.
  void claim(std::span<const Operand> operands);
  // For tests: evicts every idle storage now. With `drop`, any that has a recipe is dropped.
  void push_out(bool drop);

  // The program's own orders (runtime_orders.cpp); orders.h describes them.
  bool takes_orders() const { return has_session_.load(std::memory_order_relaxed); }
  // kNone if the storage cannot be moved, or no session is current.
  HintId give(const Operand& operand, const SwapHint& order);
  // Unless it is `at_once`, storages that live on are seen to after the next operator outside a
  // backward pass.
  void withdraw(std::span<const HintId> orders, bool at_once) noexcept;
  bool unchanged(HintId order);
  void end_region(RegionId region, NodeNumber first, NodeNumber last);
  void call_at(NodeNumber first, NodeNumber last, NodeNumber when);
  // For a node that may run no operator that the runtime sees.
  void reach(const Context& context);
  void command(GroupId group, ManualSwapper::Command command);
  // Throws NoRoom or SpillError if an ordered swap has failed since the last call.
  void report_failed_orders();
  // Whether the budget has room to keep a result that the program would rather recompute.
  bool grant(Bytes size);

 protected:
  using Lock = std::unique_lock<std::mutex>;
  using Versions = std::span<const std::shared_ptr<Version>>;

  explicit Runtime(Framework& framework) : framework_(framework) {
    storages_.before_dropping([this](Storage& storage) { sample_original(storage); });
  }

  // What each kind of top tier does in its own way. All are called under the lock, and those that
  // take it may release it for a while.
  virtual void switch_to(std::shared_ptr<EngineSession> session);
  // Makes the session current, and evicts down to its budget or throws.
  virtual void fit(Lock& lock, const std::shared_ptr<EngineSession>& session,
                   std::span<const Operand> existing) = 0;
  virtual void after_step() {}
  // For an operand that is not a storage yet. `whole` says that an operator will read all of it.
  virtual Storage* adopt(const Operand& /*operand*/, bool /*whole*/) { return nullptr; }
  virtual void admit_foreign(Operation& /*operation*/, const Operand& /*operand*/) {}
  // Makes room for the pinned storages and `extra` bytes, or refuses; then starts their loads.
  virtual void reserve_and_load(Lock& lock, Operation& operation, Bytes extra) = 0;
  // Like `make_room`, but by every means that the tier has.
  virtual bool find_room(Lock& lock, Operation& operation, Bytes extra) {
    return make_room(lock, extra, operation);
  }
  // Frees what it can of the overhead, before an operator is refused.
  virtual void tidy() {}
  virtual void await_loads(Operation& operation);
  virtual void prepare(Storage& storage, const Operation& operation, bool writes);
  virtual void before_end(const Operation& /*operation*/) noexcept {}
  virtual void after_use(Lock& /*lock*/, const Operation& /*operation*/, Storage& /*storage*/) {}
  virtual void after_operation() {}
  virtual BudgetError refusal_of(const Operation& operation, bool ran_to_its_end);
  // A resident copy of a version that is present.
  virtual Storage& copy_of(Operation* operation, const Version& version) = 0;
  // Returns whether another thread will rebuild the targets for this asker.
  virtual bool delegate_rebuild(const Operation& /*asker*/, Versions /*targets*/) { return false; }
  // The check of a replay: the first comes before a drop, and the second gets the pinned result.
  // One that cannot tell yet returns true, and reports a mismatch later through `lost_`.
  virtual void sample_original(Storage& storage);
  virtual bool matches_original(Operation& replay, const Storage& dropped, Storage& rebuilt);
  // After a replay was refused: evicts what only its asker may, and returns whether any left.
  virtual bool evict_for_replay(Lock& /*lock*/, const Operation& /*asker*/) { return false; }
  virtual void load_now(Storage& storage) = 0;
  // Where the places of resident storages matter: moves them out of the way, and returns true.
  virtual bool compact() { return false; }
  // It has lost its last order, and lives on.
  virtual void dismiss(Storage& /*storage*/, const ManualSwapper::Released& /*how*/) noexcept {}
  // Before a storage is removed. Returns whether the framework must then free its memory.
  virtual bool let_go(Storage& /*storage*/) { return false; }

  // Lets an operation's storages be swapped, but not dropped, while it waits.
  class LiftedPins {
   public:
    LiftedPins(Runtime& runtime, const Operation& operation);
    LiftedPins(const LiftedPins&) = delete;
    LiftedPins& operator=(const LiftedPins&) = delete;
    ~LiftedPins();

   private:
    Runtime& runtime_;
    const Operation& operation_;
    const bool lifted_;
  };

  // runtime.cpp
  Storage* resolve(const Operand& operand, bool whole = false);
  Storage& add(std::unique_ptr<Block> block, os::Span bytes, State state);
  // Returns whether the framework must now free its memory.
  bool remove(Storage& storage);
  void begin(Operation& operation, std::span<Storage* const> arguments,
             std::span<const Operand> operands);
  bool bind(const Context& context);
  void pin(Operation& operation, Storage& storage);
  template <typename Function>
  void for_each_pinned(const Operation& operation, Function function) {
    for (const Pin& pin : operation.pinned) {
      if (Storage* storage = storages_.find(pin.storage)) function(*storage);
    }
  }

  // runtime_sessions.cpp
  void make_room_to_enter(Lock& lock, EngineSession& session);
  // Rebuilds the dropped storages that fit in `room`, as far as it can.
  void rebuild_all(Lock& lock, Bytes room);

  // runtime_orders.cpp
  void dismiss_released() noexcept;

  // runtime_room.cpp
  bool make_room(Lock& lock, Bytes extra, Operation& operation);
  void refuse_for_the_heap(const Operation& operation);
  void start_loads(Operation& operation);
  void wait_for_others(Lock& lock, Operation& operation);
  void wait_for_transfers(Lock& lock, Operation& operation);
  bool may_wait_for_program(const Operation& operation);
  void check_for_interrupt(Lock& lock, const Operation& operation);
  // Waits while another thread's rebuild has changed settings that all threads share.
  void await_own_settings(Lock& lock, Operation& operation);
  bool sees_other_settings(const Operation& operation) const;
  std::unique_ptr<Pause> pause_program(Lock& lock, Seconds patience);

  // runtime_recipes.cpp
  // Returns whether the operator can be replayed.
  bool record(Operation& operation, Recording& recording, Seconds seconds);
  void mark_activation(Storage& storage);
  // Null if there is no room for it.
  std::shared_ptr<Version> snapshot_of(Storage& storage) noexcept;
  // Frees those that no dropped storage needs, with the recipes that read them.
  void discard_snapshots();
  void before_write(Lock& lock, Operation& operation, const Operand& operand);
  // Parts a version from bytes that are about to change, so that no dropped storage is lost.
  void release_version(Lock& lock, Operation& operation, const std::shared_ptr<Version>& version);
  void invalidate_version(Version& version);
  void preserve(Operation* operation, const std::shared_ptr<Version>& version);
  void retain(Storage& storage);
  static bool is_needed(const Storage& storage);
  void discard_unneeded();

  // runtime_rebuild.cpp
  void rebuild(Lock& lock, Operation& asker, Versions targets);
  std::unique_ptr<Pause> await_turn_to_rebuild(Lock& lock, Operation& asker, Versions targets);
  void rebuild_once(Lock& lock, Operation& asker, Versions targets);
  void replay_all(Lock& lock, const Operation& asker, Versions targets);
  void replay_for(Lock& lock, const Operation& asker, const Recipe& recipe);
  void replay(Lock& lock, Operation& operation, const Recipe& recipe);
  void refill(Storage& dropped, Storage& donor);

  // A subclass destroys the storages before whatever their blocks point to.
  void clear();

  Framework& framework_;
  std::mutex mutex_;
  std::condition_variable operation_ended_;
  RecipeBook recipes_;
  StorageTable storages_;
  ManualSwapper hints_{storages_};
  std::vector<Storage*> retained_;
  std::shared_ptr<EngineSession> session_;
  std::atomic<bool> has_work_{false};
  std::atomic<bool> has_session_{false};
  std::atomic<bool> recomputes_{false};
  bool rebuilding_ = false;
  bool settings_changed_ = false;  // by that rebuild
  bool stock_kernels_ = true;      // no kernel that a replay may reach is the program's own
  std::exception_ptr lost_;        // why a tensor got wrong bytes, if no operator could say so then
  bool inside_ = false;            // the session's block
  bool stepped_in_block_ = false;  // since it was entered
  int running_ = 0;                // operations, without those that wait for room
  int running_bound_ = 0;
  Seconds last_active_ = 0;
  Seconds last_interrupt_check_ = 0;
};

}  // namespace ebbtide
