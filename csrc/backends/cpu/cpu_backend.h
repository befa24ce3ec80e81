#pragma once

#include "backends/cpu/exit_watch.h"
#include "backends/cpu/fault_server.h"
#include "backends/cpu/oversized_storages.h"
#include "backends/cpu/ram_admission.h"
#include "backends/cpu/unmanaged_inputs.h"

namespace ebbtide {

// The back end for RAM. It is the framework's allocator, and a block keeps its address, so any code
// may touch a storage at any time. A process has one, because it has one allocator. Thread-safe.
class CpuBackend final : private Backend {
 public:
  explicit CpuBackend(CpuFramework& framework, Clock clock = now);
  ~CpuBackend();

  Engine& engine() { return engine_; }

  // Sessions. The last one entered stays current until it is closed.

  std::shared_ptr<CpuSession> open(const SessionOptions& options);
  // `existing` are the storages made so far. Evicts down to the budget, or throws.
  void enter(const std::shared_ptr<CpuSession>& session, std::span<const Operand> existing);
  // As Engine::resize.
  void resize(const std::shared_ptr<CpuSession>& session, const BudgetSize& size);
  // Brings back up to `room` bytes of storages. The rest stay valid where they are.
  void close(CpuSession& session, Bytes room);
  // Hints need a session's disk. With none current, this makes one that is never entered.
  void stand_by(const SessionOptions& options);
  // Why a write failed that the session did without, once.
  std::string take_disk_failure();

  // Allocating.

  // Null if the framework should allocate. The operation must belong to an OpScope.
  std::byte* allocate(Bytes size, Operation& operation);
  // Makes room for memory that the framework allocates itself, or refuses. It does not begin the
  // operation.
  void admit_unmanaged(Operation& operation, Bytes size);
  // A storage that stays in a spill file in `folder`, and is used through its mapping.
  std::byte* allocate_below(Bytes size, const std::string& folder);
  void keep(std::span<const Operand> operands);

  // Access outside any operator. These rebuild what is dropped, past the budget if need be, and
  // throw only if that is impossible, or if a deferred storage does not fit.

  // Code is about to learn the address.
  void expose(const std::byte* data, const Context& context = {});
  // Keeps the storage readable with no fault, for code that forgets the address by `end_reading`.
  // Returns kNone if it is not managed.
  StorageId begin_reading(const std::byte* data, const Context& context);
  void end_reading(StorageId id) noexcept;
  // A replay may not run the program's own code, so while a kernel is replaced, nothing is dropped.
  // Returns whether the session was recomputing until now.
  bool set_stock_kernels(bool stock, const Context& context);
  // Whether these are a mapped file, of which the budget cannot hold all.
  bool streams_from_file(os::Span bytes);

  // The process.

  void before_fork() noexcept;
  void after_fork_in_parent() noexcept;
  // Builds a new back end in the place of the old, with the same storages and no session. The old
  // one is not destroyed, since the child has none of the threads that it would join.
  static void replace_in_forked_child(CpuBackend* backend) noexcept;
  // Before a library is loaded that may page in that much, faster than the watchdog can evict.
  void make_room_for_library(Bytes size);
  // Call before the program finalizes.
  void before_finalizing();
  // Holds the budget that was entered last while the process exits.
  void before_exit() noexcept { exit_watch_.start(); }
  // Before the program's last session closes.
  void make_room_for_exit();

 private:
  struct Inheritance {
    PersistentState state;
    PageStore pages;
  };

  CpuBackend(CpuFramework& framework, Clock clock, std::shared_ptr<Inheritance> inheritance,
             bool in_forked_child);

  Storage* adopt(const Operand& operand, bool whole) override;
  void reserve_and_load(Operation& operation, Bytes extra,
                        std::span<const Operand> unmanaged) override;
  void prepare(Storage& storage, const Operation& operation, bool writes) override;
  void finish(const Operation& operation) noexcept override;
  void after_step() override;
  bool on_free(Storage& storage) override;
  Storage& copy(Operation* operation, const Version& version) override;
  void drop(Storage& storage) override;
  void rebuild(Operation& asker, Versions targets) override;
  bool refill(Operation& replay, Storage& dropped, Storage& result) override;
  bool watch(Storage& storage) override;
  bool watching_takes_time() const override { return !framework_.reports_addresses(); }
  Hash digest(Operation& operation, os::Span bytes) override;
  Storage* reserve(Bytes size) override;
  std::byte* address_of(const Storage& storage) override { return storage.bytes.data; }
  void read(const Storage& storage, Bytes offset, os::Span to) override;

  std::shared_ptr<CpuSession> make_session(const SessionOptions& options);
  void switch_to(const std::shared_ptr<CpuSession>& session, Engine::Phase phase);
  void fit(const std::shared_ptr<CpuSession>& session);
  void stop_helpers();
  void stop_watching_stores();
  bool has_capacity();
  std::unique_ptr<PageBlock> allocate_block(Bytes size);
  void load_now(Storage& storage);
  void before_mapped_access() noexcept;

  CpuFramework& framework_;
  const Clock clock_;
  const std::shared_ptr<Inheritance> inheritance_;
  StorageTable& storages_;
  PageStore& pages_;
  const std::shared_ptr<CpuSession> placeholder_;
  Engine engine_;
  CpuContext context_;
  PrivateViews private_views_{context_};
  Watchdog watchdog_{context_, private_views_};
  FaultServer fault_server_;
  UnmanagedInputs unmanaged_{context_, watchdog_};
  RamAdmission admission_{context_, watchdog_};
  OversizedStorages oversized_{context_, admission_};
  ExitWatch exit_watch_{context_};
};

}  // namespace ebbtide
