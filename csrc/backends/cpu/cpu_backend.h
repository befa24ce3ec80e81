#pragma once

#include "backends/cpu/disk_tier.h"
#include "backends/cpu/pages/page_block.h"
#include "backends/cpu/ram_budget.h"
#include "backends/cpu/watchdog.h"
#include "engine/engine.h"

namespace ebbtide {

// The runtime for RAM. It is the framework's allocator, and a block keeps its address, so any code
// may touch a storage at any time. A process has one, because it has one allocator.
//
// Lock order: the runtime, then the mapped files, then the spill views, a spill file or the arena.
class CpuRuntime final : public Runtime {
 public:
  explicit CpuRuntime(Framework& framework) : Runtime(framework) {}
  ~CpuRuntime() override;

  // cpu_sessions.cpp
  std::shared_ptr<EngineSession> open(const SessionOptions& options);
  void close(EngineSession& session, Bytes room) override;
  void stand_by(const SessionOptions& options) override;
  void before_fork() noexcept;
  void after_fork(bool in_child) noexcept;

  // cpu_runtime.cpp
  // Null if the framework should allocate.
  std::byte* allocate(Bytes size, Operation& operation);
  // A storage that stays in a spill file in `folder`, and is used through its mapping.
  std::byte* allocate_below(Bytes size, const std::string& folder);
  void keep(std::span<const Operand> operands);
  // Why a write failed that the session did without, once.
  std::string take_disk_failure();

  // cpu_lent.cpp
  // Call before the program finalizes, which would end a thread that waits for a pause.
  void stop_sharing_views();

  // cpu_demands.cpp
  // These rebuild what is dropped, past the budget if need be, and throw only if that is
  // impossible.
  //
  // Code outside an operator is about to learn the address.
  void expose(const std::byte* data, const Context& context = {});
  // Keeps the storage readable with no fault, for code that forgets the address by `end_reading`.
  // Returns kNone if it is not managed.
  StorageId begin_reading(const std::byte* data, const Context& context);
  void end_reading(StorageId id) noexcept;
  // A replay may not run the program's own code, so while a kernel is replaced, nothing is dropped.
  // Returns whether the session was recomputing until now.
  bool set_stock_kernels(bool stock, const Context& context);

  // cpu_foreign.cpp
  // Whether these are a mapped file, of which the budget cannot hold all.
  bool streams_from_file(os::Span bytes);

  // cpu_overhead.cpp
  // Makes room for memory that the framework allocates itself, or refuses. It does not begin the
  // operation.
  void admit_unmanaged(Operation& operation, Bytes size);
  // Holds the budget that was entered last while the process exits.
  void before_exit() noexcept;

 private:
  static PageBlock& pages(const Storage& storage) {
    return static_cast<PageBlock&>(*storage.block);
  }
  static SpillFile* file_of(EngineSession& session) {
    return static_cast<DiskTier&>(session.tier()).file().get();
  }
  DiskTier& disk() { return static_cast<DiskTier&>(session_->tier()); }
  RamBudget& ram_budget() { return static_cast<RamBudget&>(session_->budget()); }

  // cpu_sessions.cpp
  std::shared_ptr<EngineSession> make_session(const SessionOptions& options);
  void switch_to(std::shared_ptr<EngineSession> session) override;
  void fit(Lock& lock, const std::shared_ptr<EngineSession>& session,
           std::span<const Operand> existing) override;
  void after_step() override;
  void stop_helpers(Lock& lock);
  Seconds check(bool pages_were_shed);

  // cpu_runtime.cpp
  void reserve_and_load(Lock& lock, Operation& operation, Bytes extra) override;
  bool find_room(Lock& lock, Operation& operation, Bytes extra) override;
  // For room that the caller can do without. It waits for no other thread.
  bool try_room(Bytes size);
  void expect_buffers(const Operation& operation, Bytes extra);
  void await_loads(Operation& operation) override;
  void prepare(Storage& storage, const Operation& operation, bool writes) override;
  void after_use(Lock& lock, const Operation& operation, Storage& storage) override;
  BudgetError refusal_of(const Operation& operation, bool ran_to_its_end) override;
  Storage& copy_of(Operation* operation, const Version& version) override;
  void load_now(Storage& storage) override;
  bool has_capacity() const;
  std::unique_ptr<PageBlock> allocate_block(Bytes size);
  void refuse(Operation& operation);

  // cpu_overhead.cpp
  bool binds_whole_process() const;
  bool find_room_once(Lock& lock, Operation& operation, Bytes extra);
  Scratch expect_scratch(Operation& operation);
  void add_spare_scratch(const Operation& operation, Scratch scratch, Bytes extra);
  Bytes spare_room(Bytes wanted, Bytes extra);
  void before_end(const Operation& operation) noexcept override;
  void check_addresses(const Operation& operation, Bytes size);
  void tidy() override;
  void release_overhead_to_enter();

  // cpu_foreign.cpp
  Storage* adopt(const Operand& operand, bool whole) override;
  void admit_foreign(Operation& operation, const Operand& operand) override;
  bool is_file_near_budget(os::Span pages);
  void before_raw_access() noexcept;
  bool try_fault_in(const Operation& operation, const Operand& operand);
  bool let_go(Storage& storage) override;
  Storage& add_adopted(std::unique_ptr<PageBlock> block, os::Span bytes);
  void free_orphans();

  // cpu_lent.cpp
  // How long a pause waits for other threads: as a rule, and when an operator would be refused.
  static constexpr Seconds kBriefPatience = 0.02;
  static constexpr Seconds kLastPatience = 5;
  bool evict_for_replay(Lock& lock, const Operation& asker) override;
  bool evict_lent(Lock& lock, const Operation& operation, Seconds patience);
  void load_lent(Lock& lock, Operation& operation, Bytes extra);
  void watch_private_views();
  void share_private_views();
  void join_view_sharer(Lock& lock);

  // cpu_demands.cpp
  void bring_back(Lock& lock, const std::shared_ptr<Version>& version, const Context& context);
  bool delegate_rebuild(const Operation& asker, Versions targets) override;
  void give_address_away(Lock& lock, Storage& storage, const Context& context) noexcept;
  static void demand(Storage& storage);
  void start_serving_demands();
  void stop_serving_demands(Lock& lock);
  void serve_demands();
  void serve(Lock& lock, const std::shared_ptr<Version>& version) noexcept;

  Memory memory_;
  std::vector<std::shared_ptr<EngineSession>> abandoned_;  // the parent's, in a forked child
  std::vector<std::weak_ptr<EngineSession>> sessions_;
  std::vector<std::weak_ptr<SpillFile>> files_;  // extents keep them beyond their sessions
  std::vector<std::shared_ptr<SpillFile>> files_in_fork_;
  // What was stored to a mapped storage that has died, while the rest of its mapping lives.
  std::list<std::pair<os::Span, Extent>> orphans_;
  std::weak_ptr<SpillFile> below_;  // for `allocate_below`
  std::string below_folder_;
  Seconds last_release_ = 0;  // of unneeded pages
  Seconds last_check_ = 0;    // these two are the watchdog's
  Seconds resumed_at_ = 0;
  Bytes overhead_when_shared_ = 0;  // the least since private views were last seen to
  std::string disk_failure_;
  std::atomic<Bytes> budget_for_exit_ = kUnlimited;
  bool forked_ = false;
  bool exiting_ = false;
  bool stopping_ = false;  // the thread that serves demands
  std::unique_ptr<std::thread> demand_thread_;
  std::unique_ptr<Watchdog> watchdog_;
  // It may wait for the program, so it is never joined under the lock.
  std::unique_ptr<WorkQueue> view_sharer_;
  CompletionPtr views_shared_;
};

}  // namespace ebbtide
