#include "backends/cpu/cpu_backend.h"

#include <unistd.h>

#include <cstring>

#include "base/log.h"
#include "engine/refusal.h"
#include "os/checksum.h"

namespace ebbtide {
namespace {

// Outside the budget, larger requests are the framework's, which touches no page and refuses the
// impossible ones. The arena would make them resident at once.
constexpr Bytes kLargestUnbound = 256 * kMiB;
constexpr Seconds kPatienceToClose = 0.25;

}  // namespace

CpuBackend::CpuBackend(CpuFramework& framework, Clock clock)
    : CpuBackend(framework, clock, std::make_shared<Inheritance>(), false) {}

CpuBackend::CpuBackend(CpuFramework& framework, Clock clock,
                       std::shared_ptr<Inheritance> inheritance, bool in_forked_child)
    : framework_(framework),
      clock_(clock),
      inheritance_(std::move(inheritance)),
      storages_(inheritance_->state.storages),
      pages_(inheritance_->pages),
      placeholder_(make_session(SessionOptions::no_session())),
      engine_(*this, framework, inheritance_->state, {placeholder_, &placeholder_->state}, clock),
      context_{engine_, pages_, placeholder_},
      fault_server_(context_, in_forked_child) {}

CpuBackend::~CpuBackend() {
  const std::lock_guard held(engine_.lock());
  switch_to(placeholder_, Engine::Phase::kNoSession);
  stop_helpers();
}

// Sessions.

std::shared_ptr<CpuSession> CpuBackend::open(const SessionOptions& options) {
  return engine_.with_lock([&] { return make_session(options); });
}

std::shared_ptr<CpuSession> CpuBackend::make_session(const SessionOptions& options) {
  // A forked child has none of the threads that its parent's sessions would join.
  const auto destroy = [process = getpid()](const CpuSession* session) {
    if (getpid() == process) delete session;
  };
  std::shared_ptr<CpuSession> session(
      new CpuSession(options, {*this, framework_, storages_, clock_}, pages_), destroy);
  pages_.track(session->disk.file());
  return session;
}

void CpuBackend::switch_to(const std::shared_ptr<CpuSession>& session, Engine::Phase phase) {
  watchdog_.stop();
  oversized_.release_all();
  engine_.switch_to({session, &session->state}, phase);
  context_.session = session;
  pages_.memory().arena.set_cap(0);
  pages_.memory().files.set_budget(kUnlimited);  // or the watchdog would defend the last budget
  if (!engine_.has_session()) return;
  try {
    watchdog_.start();
  } catch (const std::exception&) {
    switch_to(placeholder_, Engine::Phase::kNoSession);  // no session runs without it
    throw;
  }
}

void CpuBackend::stand_by(const SessionOptions& options) {
  const std::lock_guard held(engine_.lock());
  if (engine_.has_session()) return;
  switch_to(make_session(options), Engine::Phase::kStandby);
  context_.budget().measure();
  engine_.ops().note_activity();
}

void CpuBackend::enter(const std::shared_ptr<CpuSession>& session,
                       std::span<const Operand> existing) {
  const std::lock_guard held(engine_.lock());
  if (session->state.recomputes()) fault_server_.start();
  if (session != context_.session) {
    switch_to(session, Engine::Phase::kOpen);
    os::trim_heap();
  }
  for (const Operand& operand : existing) {
    // A mapped one that has been read already would take the budget's room for good.
    if (engine_.resolve(operand) == nullptr &&
        os::absent_bytes(os::whole_pages(operand.bytes)) < operand.bytes.size / 2) {
      engine_.resolve(operand, true);
    }
  }
  session->state.stop_watching();

  fit(session);
  if (session == context_.session) engine_.enter();
}

void CpuBackend::resize(const std::shared_ptr<CpuSession>& session, const BudgetSize& size) {
  const std::lock_guard held(engine_.lock());
  engine_.resize(session->state, size, [&] { fit(session); });
  if (session == context_.session) return;
  // Measuring has applied its limits to the pages of the session that is current.
  pages_.memory().files.set_budget(kUnlimited);
  context_.budget().measure();
  context_.budget().shrink_arena_for(0);
}

void CpuBackend::fit(const std::shared_ptr<CpuSession>& session) {
  RamBudget& budget = session->budget;
  if (budget.binds_whole_process()) {
    budget.measure();
    // Files first, which costs less than evicting.
    if (budget.limit() < storages_.resident()) budget.release_files();
  }
  // Twice, because the edges of adopted storages and the allocator's own pages stay behind.
  for (int round = 0; round < 2 && session == context_.session; ++round) {
    Operation nothing(entering());
    budget.measure();
    if (!admission_.find_room(nothing, 0)) throw refusal(session->state, {.what = entering()});
  }
  exit_watch_.note_budget();
  watchdog_.wake();
}

void CpuBackend::close(CpuSession& session, Bytes room) {
  const std::lock_guard held(engine_.lock());
  if (&session == context_.session.get()) switch_to(placeholder_, Engine::Phase::kNoSession);
  pages_.free_orphans();
  // Under another session's budget, its storages stay where they are and load on demand.
  if (engine_.phase() == Engine::Phase::kEntered) return;

  std::unique_ptr<Pause> pause;
  const auto needs_pause = [](const Storage& storage) {
    return storage.away() && storage.has_external_view();
  };
  if (std::ranges::any_of(storages_.all(), needs_pause)) {
    pause = engine_.ops().pause_program(kPatienceToClose);
  }
  for (Storage& storage : storages_.all()) {
    if (pause && pause->may_fill(storage.bytes) && storage.has_external_view()) continue;
    storages_.finish(storage);
    PageBlock& block = pages_.block_of(storage);
    if (block.file() != session.disk.file().get()) continue;
    if (storage.state == State::kSwapped && storage.size() <= room) {
      room -= storage.size();
      load_now(storage);
    }
    if (storage.state == State::kResident) block.prepare_write();  // drops its copy
  }
  pause.reset();
  engine_.recomputer().rebuild_within(room);
  if (!engine_.has_session() && storages_.dropped() == 0) stop_helpers();
}

void CpuBackend::stop_helpers() {
  private_views_.join();
  if (engine_.has_session()) return;
  stop_watching_stores();
  fault_server_.stop();
}

// With no FaultServer, a store would wait for ever.
void CpuBackend::stop_watching_stores() {
  for (Storage& storage : storages_.all()) {
    PageBlock& block = pages_.block_of(storage);
    if (!block.watched()) continue;
    if (storage.version) engine_.recomputer().invalidate_version(*storage.version);
    block.unwatch();
    block.prepare_write();
  }
}

std::string CpuBackend::take_disk_failure() {
  return engine_.with_lock([&] { return admission_.take_disk_failure(); });
}

void CpuBackend::after_step() {
  // The program's own code runs between steps, and may hand an address to the kernel.
  storages_.finish_if([](const Storage& storage) { return storage.block->exposed(); });
  if (storages_.swapped() > 0) watchdog_.wake();
  exit_watch_.note_budget();  // it may have grown
  pages_.free_orphans();
}

// How storages come and go.

std::byte* CpuBackend::allocate(Bytes size, Operation& operation) {
  const std::lock_guard held(engine_.lock());
  // A replay's results must be blocks, whose pages can go to the dropped storage's address.
  if (!operation.replay) {
    engine_.ops().await_own_settings(operation);
    if (!engine_.has_session() || !has_capacity()) return nullptr;
    if (!operation.begun) engine_.begin(operation);
    if (!operation.bound && size > kLargestUnbound) return nullptr;
  }
  if (Storage* below = oversized_.allocate(operation, size)) {
    pin_result(operation, *below);
    reserve_and_load(operation, 0, {});
    engine_.await_loads(operation);
    oversized_.open_window(*below, operation);
    return below->bytes.data;
  }
  const Bytes rounded = round_up(size, os::page_size());
  operation.peak_allocated = std::max(operation.peak_allocated, operation.allocated + rounded);
  admission_.reserve_and_load(operation, rounded);
  engine_.await_loads(operation);
  if (!engine_.has_session() && !operation.replay) return nullptr;  // closed during a wait

  std::unique_ptr<PageBlock> block;
  try {
    block = operation.refused ? PageBlock::allocate_swapped_out(pages_.memory(), rounded,
                                                                *context_.session->disk.file())
                              : allocate_block(rounded);
  } catch (const SpillError&) {
    throw refusal_of(engine_.session(), operation, false);
  }
  const os::Span bytes{block->span().data, size};
  Storage& storage = pages_.add(engine_, std::move(block), bytes,
                                operation.refused ? State::kSwapped : State::kResident);
  if (operation.bound) storages_.note_peak();
  operation.allocated += rounded;
  pin_result(operation, storage);
  oversized_.open_window(storage, operation);
  return bytes.data;
}

std::unique_ptr<PageBlock> CpuBackend::allocate_block(Bytes size) {
  return pages_.allocate(size, engine_.has_session() ? context_.budget().total() : 0);
}

// Each storage takes at least one of the process's limited mappings.
bool CpuBackend::has_capacity() {
  return storages_.count() < static_cast<std::size_t>(os::max_mappings() / 3);
}

void CpuBackend::admit_unmanaged(Operation& operation, Bytes size) {
  const std::lock_guard held(engine_.lock());
  const bool in_block =
      engine_.phase() == Engine::Phase::kEntered || operation.context.backward_of_block;
  if (!in_block || !context_.budget().binds_whole_process() || !engine_.session().watching() ||
      operation.replay || operation.context.worker_thread) {
    return;
  }
  if (operation.begun) {
    admission_.reserve_and_load(operation, size);
    engine_.await_loads(operation);
  } else if (!admission_.find_room(operation, size)) {
    // They will go on growing, and by how much cannot be known. Doubling finds out in few tries.
    throw refusal(engine_.session(), {.what = operation.info,
                                      .need = size > kMiB ? size : 0,
                                      .allowance = context_.budget().growth_in_step(),
                                      .context = operation.context});
  }
  context_.budget().shrink_arena_for(size);
}

std::byte* CpuBackend::allocate_below(Bytes size, const std::string& folder) {
  const std::lock_guard held(engine_.lock());
  if (!has_capacity()) {
    throw SpillError(
        "ebbtide: the process has as many mappings as vm.max_map_count allows. Raise it, or use "
        "fewer and larger tensors.",
        ENOMEM);
  }
  auto block = PageBlock::allocate_swapped_out(pages_.memory(), round_up(size, os::page_size()),
                                               *pages_.file_in(folder));
  const os::Span bytes{block->span().data, size};
  Storage& storage = pages_.add(engine_, std::move(block), bytes, State::kSwapped);
  storages_.set_unmovable(storage, UnmovableReason::kMapped);
  return bytes.data;
}

Storage* CpuBackend::adopt(const Operand& operand, bool whole) {
  if (operand.bytes.size < 2 * os::page_size()) return nullptr;  // it may hold no whole page
  const auto is_mapped = [&] {
    return !storages_.overlaps(operand.bytes) && os::maps_file_privately(operand.bytes);
  };
  // A storage moves whole. So a memory-mapped embedding table is not managed: only the rows that
  // are read take memory.
  const bool mapped = whole && has_capacity() && operand.bytes.size <= context_.budget().total() &&
                      framework_.take_over_part(operand, is_mapped);
  if (!mapped && !framework_.take_over(operand, has_capacity())) return nullptr;
  auto block =
      (mapped ? PageBlock::adopt_mapped : PageBlock::adopt)(pages_.memory(), operand.bytes);
  Storage& storage = pages_.add(engine_, std::move(block), operand.bytes, State::kResident);
  engine_.note_older_than_session(storage);
  return &storage;
}

void CpuBackend::keep(std::span<const Operand> operands) {
  const std::lock_guard held(engine_.lock());
  for (const Operand& operand : operands) {
    Storage* storage = storages_.find(operand.bytes.data);
    if (storage == nullptr) storage = adopt(operand, false);
    if (storage == nullptr || storage->unmovable == UnmovableReason::kMapped) continue;
    engine_.session().trace_free(*storage);
    storages_.set_unmovable(*storage, UnmovableReason::kKept);
  }
}

bool CpuBackend::on_free(Storage& storage) {
  const bool entered = engine_.phase() == Engine::Phase::kEntered;
  return pages_.remove(storage, entered ? context_.session->disk.file().get() : nullptr);
}

// Operators.

void CpuBackend::reserve_and_load(Operation& operation, Bytes extra,
                                  std::span<const Operand> unmanaged) {
  for (const Operand& operand : unmanaged) {
    if (operation.bound && engine_.has_session()) unmanaged_.admit(operation, operand);
  }
  oversized_.admit(operation);
  admission_.reserve_and_load(operation, extra);
}

void CpuBackend::prepare(Storage& storage, const Operation& operation, bool writes) {
  PageBlock& block = pages_.block_of(storage);
  if (writes) block.unwatch();
  writes ? block.prepare_write() : block.prepare_read();
  if (!operation.refused && !operation.info.peeks) block.populate();
  if (storage.state != State::kSwapped) return;
  if (storage.unmovable == UnmovableReason::kMapped && !storage.has_external_view()) {
    block.share_view();
  }
  oversized_.open_window(storage, operation);
  watchdog_.alert();
}

void CpuBackend::finish(const Operation& operation) noexcept {
  try {
    pages_.memory().files.end_uses(&operation,
                                   engine_.has_session() ? &context_.budget().process() : nullptr);
    admission_.end_scratch(operation);
  } catch (const std::exception& error) {
    log_debug("could not learn the scratch of ", operation.info.name, ": ", error.what());
  }
  for_each_pinned(storages_, operation,
                  [&](Storage& storage) { oversized_.close_window(storage, operation); });
  if (operation.replay) return;
  for_each_pinned(storages_, operation, [&](Storage& storage) {
    if (storage.unmovable == UnmovableReason::kMapped) {
      pages_.memory().views.drop_pages(pages_.block_of(storage).span());
    }
    // Nobody watched its address meanwhile, and a kernel from outside the framework may keep it.
    // A chain still holds its leaves, so that is left to their next operator.
    if (storage.state != State::kDropped && !storage.address_taken && !operation.info.in_blocks &&
        (!operation.info.builtin || storage.has_external_view())) {
      // It still has its pins, so it must not keep other threads waiting.
      engine_.recomputer().before_exposing(storage, operation.context, /*patience=*/0);
      storages_.expose(storage);
    }
  });
}

// Recomputing.

Storage& CpuBackend::copy(Operation* /*operation*/, const Version& version) {
  const os::Span from = version.bytes();
  const Bytes offset = os::address_of(from.data) % kKernelAlignment;
  std::unique_ptr<PageBlock> block = allocate_block(round_up(offset + from.size, os::page_size()));
  const os::Span to = block->span().part(offset, from.size);
  std::memcpy(to.data, from.data, from.size);
  return pages_.add(engine_, std::move(block), to, State::kResident);
}

void CpuBackend::drop(Storage& storage) {
  storage.version->sample = sampled_checksum(storage.bytes);
  pages_.block_of(storage).drop();
}

void CpuBackend::rebuild(Operation& asker, Versions targets) {
  if (fault_server_.must_serve(asker)) return fault_server_.request_and_wait(asker, targets);
  while (true) {
    try {
      return engine_.recomputer().rebuild(asker, targets);
    } catch (const BudgetError&) {
      // A replay may not pause the program, but its asker may.
      if (!admission_.evict_in_pause(asker, RamAdmission::kLastPatience)) throw;
    }
  }
}

bool CpuBackend::refill(Operation& /*replay*/, Storage& dropped, Storage& result) {
  if (!dropped.deferred && sampled_checksum(result.bytes) != dropped.version->sample) return false;
  if (const std::exception_ptr error = storages_.finish(result)) std::rethrow_exception(error);
  if (result.state == State::kSwapped) load_now(result);
  if (result.state != State::kResident)
    throw std::runtime_error("ebbtide: a replay's result is away");
  pages_.block_of(dropped).refill(pages_.block_of(result));
  return true;
}

// RLIMIT_DATA does not count read-only pages, so under one a watched block might fail to open.
bool CpuBackend::watch(Storage& storage) try {
  if (framework_.reports_addresses() || storage.retained) return true;
  if (os::data_limit() || storage.oversized) return false;
  storages_.finish(storage);
  pages_.block_of(storage).watch();
  return true;
} catch (const std::system_error&) {
  return false;
}

Hash CpuBackend::digest(Operation& /*operation*/, os::Span bytes) { return checksum(bytes); }

// Chains.

Storage* CpuBackend::reserve(Bytes size) try {
  if (!has_capacity()) return nullptr;
  auto block = PageBlock::allocate_dropped(pages_.memory(), round_up(size, os::page_size()));
  const os::Span bytes{block->span().data, size};
  return &pages_.add(engine_, std::move(block), bytes, State::kDropped);
} catch (const std::system_error&) {
  return nullptr;
}

// In steps, so that few of a swapped storage's pages are mapped at once.
void CpuBackend::read(const Storage& storage, Bytes offset, os::Span to) {
  const bool swapped = storage.state == State::kSwapped;
  if (swapped) watchdog_.alert();
  for (Bytes done = 0; done < to.size; done += os::kHugePage) {
    std::memcpy(to.data + done, storage.bytes.data + offset + done,
                std::min(os::kHugePage, to.size - done));
    if (swapped) pages_.memory().views.drop_pages(pages_.block_of(storage).span());
  }
}

void CpuBackend::load_now(Storage& storage) {
  storages_.load_with(storage, [&] { pages_.block_of(storage).swap_in(); });
}

// Access outside any operator.

void CpuBackend::expose(const std::byte* data, const Context& context) {
  const std::lock_guard held(engine_.lock());
  Storage* storage = storages_.find(data);
  if (storage == nullptr) return;
  engine_.recomputer().rebuild_for_reader(storage->version, context);
  engine_.recomputer().before_exposing(*storage, context, OpCoordinator::kPatienceForRoom);
  engine_.session().trace_droppable(*storage);
  storages_.expose(*storage);
  // A private view under RLIMIT_DATA waits for a store, which a system call does not make.
  if (storage->has_external_view()) pages_.block_of(*storage).prepare_write();
  if (storage->state == State::kSwapped) before_mapped_access();
}

// The watchdog may be slow to get a core, so code that reads one swapped storage after another,
// such as torch.save, gives back the pages of the last itself.
void CpuBackend::before_mapped_access() noexcept try {
  watchdog_.alert();
  if (!context_.budget().binds_whole_process() || !engine_.session().watching()) return;
  context_.budget().measure();
  context_.budget().relieve_files();
} catch (const std::exception& error) {
  log_debug("could not release mapped pages: ", error.what());
}

StorageId CpuBackend::begin_reading(const std::byte* data, const Context& context) {
  const std::lock_guard held(engine_.lock());
  Storage* storage = storages_.find(data);
  if (storage == nullptr) return StorageId::kNone;
  engine_.recomputer().rebuild_for_reader(storage->version, context);
  if (storage->state == State::kLeaving) storages_.interrupt(*storage);
  ++storage->held;
  return storage->id();
}

void CpuBackend::end_reading(StorageId id) noexcept {
  const std::lock_guard held(engine_.lock());
  if (Storage* storage = storages_.find(id)) --storage->held;
}

bool CpuBackend::set_stock_kernels(bool stock, const Context& context) {
  const std::lock_guard held(engine_.lock());
  const bool recomputed = engine_.recomputes();
  engine_.set_stock_kernels(stock);
  if (!stock) engine_.recomputer().rebuild_and_forget_all(context);
  return recomputed;
}

bool CpuBackend::streams_from_file(os::Span bytes) {
  const std::lock_guard held(engine_.lock());
  return engine_.session().watching() && unmanaged_.is_file_near_budget(bytes);
}

// The process.

void CpuBackend::before_fork() noexcept {
  engine_.lock().lock();
  storages_.finish_all();
  pages_.before_fork(storages_);
}

void CpuBackend::after_fork_in_parent() noexcept {
  pages_.after_fork(storages_, false);
  engine_.lock().unlock();
}

void CpuBackend::replace_in_forked_child(CpuBackend* backend) noexcept {
  backend->pages_.after_fork(backend->storages_, true);
  CpuFramework& framework = backend->framework_;
  const Clock clock = backend->clock_;
  std::shared_ptr<Inheritance> inheritance = backend->inheritance_;
  new (backend) CpuBackend(framework, clock, std::move(inheritance), true);
  if (backend->storages_.dropped() == 0) return backend->stop_watching_stores();
  backend->engine_.with_lock([&] { backend->fault_server_.start(); });
  Guard::wake();
}

void CpuBackend::make_room_for_library(Bytes size) {
  const std::lock_guard held(engine_.lock());
  admission_.make_room_for_library(size);
}

void CpuBackend::make_room_for_exit() {
  engine_.with_lock([&] { exit_watch_.make_room(); });
}

void CpuBackend::before_finalizing() {
  engine_.with_lock([&] { private_views_.stop_for_good(); });
}

}  // namespace ebbtide
