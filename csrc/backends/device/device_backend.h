#pragma once

#include "backends/device/defragmenter.h"
#include "backends/device/host/host_tier.h"
#include "backends/device/loans.h"
#include "backends/device/operator_cost.h"
#include "backends/device/replay_checker.h"
#include "engine/engine.h"

namespace ebbtide {

// The framework's object for a storage on a device.
class DeviceOwner : public Owner {
 public:
  // Makes it an ordinary storage again, over these bytes.
  virtual void restore(std::unique_ptr<Buffer> buffer) = 0;
};

// One run of an operator's kernel.
struct Launch {
  // What running out of memory does to it.
  enum class Risk {
    kNone,              // it throws NoRoom and can be run again
    kChangesArguments,  // it throws, but may have changed an argument by then
    kChangesAlgorithm,  // it may carry on with another algorithm, and so give other bits
  };

  Hash signature = 0;  // of the operator and all that decides its sizes
  Risk risk = Risk::kNone;
  Bytes touched = 0;  // by its arguments
  Bytes guess = 0;    // at what it allocates, for its first run
  std::function<void()> kernel;
};

// The runtime for one accelerator. The framework's own allocator serves the kernels, unseen. So
// this takes storages over once they exist, learns what each operator allocates, makes that room
// beforehand, and evicts and retries if the allocator fails all the same.
//
// An operand's bytes are its block's name.
class DeviceRuntime final : public Runtime {
 public:
  DeviceRuntime(Framework& framework, Device& device) : Runtime(framework), device_(device) {}
  ~DeviceRuntime() override;

  // device_sessions.cpp
  std::shared_ptr<EngineSession> open(const SessionOptions& options);
  // Makes it current without entering it, so that storages can be taken over.
  void attend(const std::shared_ptr<EngineSession>& session);
  // Resident storages go back to the framework. While others remain, the session lingers to load
  // them on demand. At its end it throws as `confirm_replays` does.
  void close(EngineSession& session, Bytes room) override;

  void stand_by(const SessionOptions& options) override;
  // Gives back the memory that a lingering session has not needed lately. Any thread may
  // call it. Returns whether a session lingers.
  bool rest();

  // Whether a session is current that has not been closed.
  bool takes_over() const { return has_work() && !lingering_; }

  // device_runtime.cpp
  struct Origin {
    Operation* maker = nullptr;  // if the storage is its result
    bool on_this_stream = false;
    bool ordered = false;  // then even a lingering session takes it
  };
  // `surrender` gives the storage's memory, or null if it must be left alone; `bind` must then
  // arrange that freeing it calls `release` with that name. Both run under the lock.
  void take_over(void* handle, Bytes length, Origin origin,
                 const std::function<std::unique_ptr<Buffer>()>& surrender,
                 const std::function<void(DeviceBlock&)>& bind);
  // A storage that is resident only while an operator uses it. With no session, one with these
  // options lingers for it.
  DeviceBlock& allocate_below(Bytes length, const SessionOptions& options);
  // For a result whose contents are undefined. If it would take most of the budget, returns a
  // storage that takes no memory in any tier until it is used. Otherwise null. `initialize`, if
  // there is one, is then called once with its bytes, under the lock.
  using Initializer = std::function<void(std::byte*)>;
  DeviceBlock* allocate_untouched(Bytes length, const Context& context, Initializer initialize);
  // After `use` as written operands: gives them back to the framework for good.
  void disown(Operation& operation, std::span<const Operand> operands);

  // device_loans.cpp; loans.h describes these.
  bool is_pinned_by(const Operation& operation, const Operand& operand);
  bool renew_loan(const Operand& operand, Loans::Request request);
  // After `use` as a written operand.
  void lend(const Operand& operand, Loans::Request request, bool brief);
  void watch_again(Borrower borrower);
  void unprotect_loans(Borrower borrower) noexcept;
  void end_brief_loans(Borrower borrower) noexcept;
  void end_unprotected_loans() noexcept;

  // device_launch.cpp
  // After `use`, if the operator has large arguments. Nested operators call it again.
  void launch(Operation& operation, const Launch& launch);

  // device_checks.cpp
  // Waits until every replay so far has been checked, and throws if one gave another result. Call
  // it before the program sees values from the device. Otherwise a later operator throws.
  void confirm_replays();

 private:
  static DeviceBlock& block(const Storage& storage) {
    return static_cast<DeviceBlock&>(*storage.block);
  }
  DeviceBudget& budget() const { return static_cast<DeviceBudget&>(session_->budget()); }
  DeviceLink& link() const { return static_cast<HostTier&>(session_->tier()).link(); }

  // device_sessions.cpp
  std::shared_ptr<EngineSession> make_session(const SessionOptions& options, bool tuned);
  void hand_back(Lock& lock, EngineSession& session, Bytes room);
  void linger(const SessionOptions& options);
  void switch_to(std::shared_ptr<EngineSession> session) override;
  void fit(Lock& lock, const std::shared_ptr<EngineSession>& session,
           std::span<const Operand> existing) override;
  // Unpinning waits for the device, which a loop of short-lived tensors must not do each time.
  void stop_lingering_if_idle(Seconds patience = 1);

  // device_runtime.cpp
  void reserve_and_load(Lock& lock, Operation& operation, Bytes extra) override;
  void prepare(Storage& storage, const Operation& operation, bool writes) override;
  void after_use(Lock& lock, const Operation& operation, Storage& storage) override;
  void after_operation() override;
  Storage& copy_of(Operation* operation, const Version& version) override;
  void load_now(Storage& storage) override;
  bool compact() override;
  void dismiss(Storage& storage, const ManualSwapper::Released& how) noexcept override;
  bool let_go(Storage& storage) override;
  void initialize(Storage& storage);
  void follow_other_streams();
  bool may_give_back(const Storage& storage) const;
  Storage& add_block(std::unique_ptr<DeviceBlock> block, State state);
  void give_back(Storage& storage);

  // device_loans.cpp
  // Makes at least `size` bytes movable again, as far as it can. Returns whether it ended a loan.
  bool revoke_loans(Bytes size = 0);
  BudgetError refusal_of(const Operation& operation, bool ran_to_its_end) override;

  // device_launch.cpp
  struct Rescue;
  // Calls `work` until it throws no NoRoom, evicting more each time. Throws BudgetError.
  void retry_on_oom(Operation& operation, const std::function<void()>& work);
  bool rescue(Operation& operation, Rescue& progress, Bytes requested);
  BudgetError out_of_memory(Operation& operation, Bytes requested);
  void make_hole(Bytes size);
  std::shared_ptr<OperatorCost> cost_of(const Launch& launch);
  void follow_orders(const Operation& operation);
  void reserve_for_kernel(Operation& operation, const Launch& launch, const OperatorCost& cost);
  void restore_arguments(Operation& operation);
  void run(Lock& lock, Operation& operation, const Launch& launch, OperatorCost* sampled);

  // device_checks.cpp
  void sample_original(Storage& storage) override;
  bool matches_original(Operation& replay, const Storage& dropped, Storage& rebuilt) override;
  void after_step() override;
  void open_checker();
  void note_mismatch();

  Device& device_;
  ReplayChecker checker_{device_};
  Defragmenter defragmenter_{device_, storages_};
  Loans loans_{device_, storages_};
  bool loans_overflow_ = false;  // the budget has needed their memory in this step
  std::unordered_map<StorageId, Initializer> initializers_;
  std::atomic<bool> lingering_ = false;  // the session is closed, or was never entered
  Seconds last_needed_ = 0;              // while it lingers
  std::set<StreamId> streams_;           // that operators have run on while it lingers
  std::vector<StorageId> awake_;         // loaded, but belonging below
  std::unordered_map<Hash, std::shared_ptr<OperatorCost>> costs_;
  int kernels_ = 0;                  // that are running
  std::exception_ptr shed_failure_;  // in the last rescue
  std::int64_t failures_seen_ = 0;   // of the allocator, as NoRoom
};

}  // namespace ebbtide
