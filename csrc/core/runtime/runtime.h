#pragma once

#include <atomic>
#include <condition_variable>
#include <span>

#include "base/errors.h"
#include "runtime/recipes.h"
#include "runtime/session.h"
#include "runtime/watchdog.h"

namespace ebbtide {

// The engine's front door. The framework reports allocations, frees and operators; the runtime
// makes each operator's storages resident and keeps the total within the session's budget.
// Thread-safe. A process has one, because it has one allocator.
//
// Lock order: the runtime, then the spill views, a spill file or the arena. Transfer threads never
// take the runtime's lock and the watchdog only tries it, so it may be held while waiting for them.
// It is released while a replay runs, and one rebuild runs at a time.
class Runtime {
 public:
  // Smaller storages are left to the framework.
  static constexpr Bytes kSmallest = 64 * kKiB;

  explicit Runtime(Framework& framework) : framework_(framework) {}
  ~Runtime();

  // Sessions (runtime_sessions.cpp). The last one entered stays current until it is closed.
  std::shared_ptr<Session> open(const SessionOptions& options);
  // `existing` are the storages made so far. Evicts down to the budget, or throws.
  void enter(const std::shared_ptr<Session>& session, std::span<const Operand> existing);
  void leave(Session& session);
  Bytes end_step(Session& session);  // returns the step's peak
  // Loads up to `room` bytes of the session's swapped storages. The rest stay valid on disk.
  void close(Session& session, Bytes room);
  Stats stats(Session& session);
  bool replaying(Session& session);
  // For a session that does not plan itself: the last step, if it has no plan, and then its plan.
  std::optional<std::pair<Trace, Limits>> unplanned_step(Session& session);
  void set_plan(Session& session, Hash structure, Plan plan);
  void before_fork() noexcept;
  void after_fork(bool in_child) noexcept;

  // Operators and storages (runtime.cpp).
  bool has_work() const { return has_work_.load(std::memory_order_relaxed); }
  bool recomputes() const { return recomputes_.load(std::memory_order_relaxed); }
  // Null if the framework should allocate.
  std::byte* allocate(Bytes size, Operation& operation);
  enum class Released { kNotOurs, kDone, kNowFreeIt };
  Released release(const std::byte* data, Operation* operation) noexcept;
  // Makes the operands resident until `end`. Nested operators call it again.
  void use(Operation& operation, std::span<const Operand> operands);
  // Must follow once the operation has begun, however it went. Throws if it was refused.
  void end(Operation& operation, std::span<const Operand> results, Recording* recording = nullptr);
  // Notes that the operands are tensors, without using them.
  void claim(std::span<const Operand> operands);
  void keep(std::span<const Operand> operands);
  // Code outside an operator is about to learn the address.
  void expose(const std::byte* data) noexcept;

 private:
  using Lock = std::unique_lock<std::mutex>;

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
  };
  using Versions = std::span<const std::shared_ptr<Version>>;

  Storage* resolve(const Operand& operand);
  Storage* adopt(const Operand& operand);
  Storage& add(std::unique_ptr<PageBlock> block, os::Span bytes, State state);
  // Returns whether the framework must now free its memory.
  bool remove(Storage& storage);
  bool has_capacity() const;
  void begin(Operation& operation, std::span<Storage* const> arguments,
             std::span<const Operand> operands);
  bool bind(const Context& context);
  void pin(Operation& operation, Storage& storage);
  std::unique_ptr<PageBlock> allocate_block(Bytes size);
  void finish_lent_transfers();
  template <typename Function>
  void for_each_pinned(const Operation& operation, Function function) {
    for (const Pin& pin : operation.pinned) {
      if (Storage* storage = residency_.find(pin.storage)) function(*storage);
    }
  }

  // runtime_room.cpp. Those that take the lock may release it for a while.
  // Makes room for the pinned storages and `extra` bytes, or refuses; then starts their loads.
  void secure(Lock& lock, Operation& operation, Bytes extra);
  void admit_foreign(const Operand& operand);
  void await_loads(Operation& operation);
  bool make_room(Lock& lock, Bytes extra, Operation& operation);
  void wait_for_others(Lock& lock, Operation& operation);
  void refuse(Operation& operation);
  BudgetError refusal_of(const Operation& operation, bool ran_to_its_end);

  // runtime_recipes.cpp
  // Returns whether the operator can be replayed.
  bool record(Operation& operation, Recording& recording, Seconds seconds);
  void mark_activation(Storage& storage);
  void before_write(Lock& lock, Operation& operation, const Operand& operand);
  // Each parts a version from bytes that are about to change, so that no dropped storage is lost.
  void release_version(Lock& lock, Operation& operation, const std::shared_ptr<Version>& version);
  void release_version(Lock& lock, Storage& storage) noexcept;
  void give_up(Version& version);
  void preserve(const std::shared_ptr<Version>& version);
  void retain(Storage& storage);
  static bool is_needed(const Storage& storage);
  void discard_unneeded();

  // runtime_rebuild.cpp
  void rebuild(Lock& lock, Operation& asker, Versions targets);
  void replay_all(Lock& lock, const Operation& asker, Versions targets);
  void replay(Lock& lock, Operation& operation, const Recipe& recipe);
  void refill(Storage& dropped, Storage& donor);
  static void demand(Storage& storage);
  void await_rebuild(Lock& lock, Storage& storage);
  void start_serving_demands();
  void stop_serving_demands(Lock& lock);
  void serve_demands();
  void serve(Lock& lock, const std::shared_ptr<Version>& version) noexcept;

  void switch_to(std::shared_ptr<Session> session);
  Seconds check(bool pages_were_shed);

  Framework& framework_;
  Memory memory_;
  std::mutex mutex_;
  std::condition_variable operation_ended_;
  RecipeBook recipes_;
  Residency residency_;
  std::vector<Storage*> retained_;
  std::shared_ptr<Session> session_;
  std::vector<std::shared_ptr<Session>> abandoned_;  // the parent's, in a forked child
  std::vector<std::weak_ptr<Session>> sessions_;
  std::vector<std::weak_ptr<SpillFile>> files_;  // extents keep them beyond their sessions
  std::vector<std::shared_ptr<SpillFile>> files_in_fork_;
  std::atomic<bool> has_work_{false};
  std::atomic<bool> recomputes_{false};
  bool rebuilding_ = false;
  bool forked_ = false;
  bool stopping_ = false;    // the thread that serves demands
  std::exception_ptr lost_;  // why a tensor that was read outside any operator got wrong bytes
  std::unique_ptr<std::thread> demand_thread_;
  bool inside_ = false;            // the session's block
  bool stepped_in_block_ = false;  // since it was entered
  int running_ = 0;                // operations, without those that wait for room
  int running_bound_ = 0;
  Seconds last_active_ = 0;
  std::unique_ptr<Watchdog> watchdog_;
};

}  // namespace ebbtide
