#pragma once

#include <set>

#include "backends/device/kernel_launcher.h"
#include "backends/device/lazy_storages.h"
#include "backends/device/read_checker.h"
#include "backends/device/write_detector.h"

namespace ebbtide {

// The back end for one accelerator. The framework's own allocator serves the kernels, unseen. So
// this takes storages over once they exist, and gives them back when its session closes.
//
// An operand's bytes are its block's name. Thread-safe.
class DeviceBackend final : private Backend {
 public:
  using StoreSource = std::function<std::shared_ptr<HostStore>()>;

  DeviceBackend(DeviceFramework& framework, Device& device, Clock clock = now);
  ~DeviceBackend();

  Engine& engine() { return engine_; }

  // Sessions. The last one entered stays current until it is closed.

  std::shared_ptr<DeviceSession> open(const SessionOptions& options,
                                      std::shared_ptr<HostStore> store);
  // Makes it current without entering it, so that storages can be taken over.
  void select(const std::shared_ptr<DeviceSession>& session);
  // Evicts down to the budget, or throws.
  void enter(const std::shared_ptr<DeviceSession>& session);
  // As Engine::resize.
  void resize(const std::shared_ptr<DeviceSession>& session, const BudgetSize& size);
  // Loads up to `room` bytes, and gives the resident storages back to the framework. While others
  // remain, the session stands by to load them. At its end it throws as `confirm_replays` does.
  void close(DeviceSession& session, Bytes room);
  // Hints and swapped memory need a session. With none current, this makes one that is never
  // entered.
  void stand_by(const SessionOptions& options, const StoreSource& store);
  // Empty unless it is on standby. Otherwise, whether it has run no operator lately.
  std::optional<bool> idle_on_standby();
  // Gives back the idle memory of a session on standby, of which all devices share the pinned part.
  void rest();
  bool takes_over() const { return engine_.phase() >= Engine::Phase::kOpen; }

  // How storages come and go.

  struct Origin {
    Operation* maker = nullptr;  // if the storage is its result
    bool on_this_stream = false;
    bool hinted = false;  // then even a session on standby takes it
  };
  // `surrender` gives the storage's memory, or null if it must be left alone; `bind` must then
  // arrange that freeing it calls Engine::on_free with that name. Both run under the lock.
  void take_over(void* handle, Bytes length, Origin origin,
                 const std::function<std::unique_ptr<Buffer>()>& surrender,
                 const std::function<void(DeviceBlock&)>& bind);
  // A storage that is resident only while an operator uses it. It calls `stand_by` first.
  DeviceBlock& allocate_below(Bytes length, const SessionOptions& options,
                              const StoreSource& store);
  // For a result whose contents are undefined. If it would take most of the budget, returns a
  // storage that takes no memory in any tier until it is used. Otherwise null.
  DeviceBlock* allocate_untouched(Bytes length, const Context& context,
                                  LazyStorages::Initializer initializer);
  // The storage has just been filled from those bytes of the host, which may be a mapped file's.
  void note_copied_from(const Operand& operand, os::Span bytes);
  // After their use as written operands: gives them back to the framework for good.
  void disown(Operation& operation, std::span<const Operand> operands);

  // Operators.

  // After OpScope::use, if the operator has large arguments. Nested operators call it again.
  void launch(Operation& operation, const Launch& launch);
  // Waits until every replay so far has been checked, and throws if one gave another result. Call
  // it before the program sees values from the device. Otherwise a later operator throws.
  void confirm_replays();
  template <typename Function>
  auto with_verifier(Function function) {
    return engine_.with_lock([&] { return function(verifier_); });
  }

  template <typename Function>
  auto with_read_checker(Function function) {
    return engine_.with_lock([&] { return function(reads_); });
  }

  // Addresses in the hands of code that no hook sees.

  template <typename Function>
  void with_loans(Function function) {
    engine_.with_lock([&] { function(loans_); });
  }
  // Does nothing, and returns true, if the storage is no longer managed. Otherwise, Loans::renew.
  bool renew_loan(const Operand& operand, Loans::Request request);
  void lend(const Operand& operand, Loans::Request request, bool brief);
  bool is_pinned_by(const Operation& operation, const Operand& operand);
  bool is_only_read_by(const Operation& operation, const Operand& operand);

 private:
  void reserve_and_load(Operation& operation, Bytes extra,
                        std::span<const Operand> unmanaged) override;
  void prepare(Storage& storage, const Operation& operation, bool writes) override;
  void finish(const Operation& operation) noexcept override;
  void after_unpinning() override;
  void after_step() override;
  bool on_free(Storage& storage) override;
  void on_hints_ended(Storage& storage, const EndedHints& how) noexcept override;
  Storage& copy(Operation* operation, const Version& version) override;
  void drop(Storage& storage) override;
  void rebuild(Operation& asker, Versions targets) override;
  bool refill(Operation& replay, Storage& dropped, Storage& result) override;
  Hash digest(Operation& operation, os::Span bytes) override {
    return verifier_.digest(operation, bytes);
  }
  bool compact() override;
  Storage* reserve(Bytes size) override;
  void on_new_leaf(Storage& storage) override { writes_.on_new_leaf(storage); }
  std::byte* address_of(const Storage& storage) override;
  void read(const Storage& storage, Bytes offset, os::Span to) override;

  std::shared_ptr<DeviceSession> make_session(const SessionOptions& options,
                                              std::shared_ptr<HostStore> store, bool tuned);
  void switch_to(const std::shared_ptr<DeviceSession>& session, Engine::Phase phase);
  void start_standby(const SessionOptions& options, const StoreSource& store);
  // Unpinning waits for the device, which a loop of short-lived tensors must not do each time.
  void end_standby_if_idle(Seconds patience = 1);
  void fit(DeviceSession& session);
  void give_all_back(const DeviceSession& session, Bytes room);

  Storage& add(std::unique_ptr<DeviceBlock> block, State state);
  bool may_give_back(const Storage& storage) const;
  void give_back(Storage& storage);
  void load_now(Storage& storage);
  void follow_hints(const Operation& operation);

  DeviceFramework& framework_;
  Device& device_;
  const Clock now_;
  PersistentState state_;
  StorageTable& storages_ = state_.storages;
  DeviceContext context_{engine_, device_, framework_};
  const std::shared_ptr<DeviceSession> placeholder_;
  Engine engine_;
  Defragmenter defragmenter_{context_, framework_};
  Loans loans_{context_};
  LazyStorages lazy_{context_};
  OomHandler oom_{context_, loans_, defragmenter_};
  Verifier verifier_{context_, oom_};
  WriteDetector writes_{context_, verifier_, !framework_.reports_addresses()};
  ReadChecker reads_{context_, verifier_};
  KernelLauncher launcher_{context_, loans_, defragmenter_, oom_};
  // These two are for a session on standby.
  Seconds last_needed_ = 0;
  std::set<StreamId> streams_;  // that operators have run on
};

}  // namespace ebbtide
