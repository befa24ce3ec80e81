// RAM as a whole: its sessions, the watchdog's checks, and forks.
#include <algorithm>

#include "backends/cpu/cpu_backend.h"

namespace ebbtide {
namespace {

// The watchdog's pauses. Each wake-up takes a core from the computation for a moment, and while
// operators keep coming, they measure the process themselves.
constexpr Seconds kShortPause = 0.0005;
constexpr Seconds kMediumPause = 0.004;
constexpr Seconds kLongPause = 0.025;
constexpr Seconds kPauseUnbound = 0.2;
constexpr Bytes kAmpleRoom = 512 * kMiB;
constexpr Seconds kAsleepAfter = 10;
constexpr Seconds kStoppedAfter = 1;

// Cached pages of the spill file can be mapped faster than the watchdog wakes.
constexpr Bytes kRoomForMappedPages = 64 * kMiB;

// Outside the block, memory and disk space that stay unused this long go back to the system.
constexpr Seconds kIdleAfter = 0.5;
// Likewise pages that a busy program has done without. A page may see two such periods.
constexpr Seconds kUnneededAfter = 0.35;
// After this long with no operator, ordered swaps no longer wait for those who hold the storages.
constexpr Seconds kRestAfter = 0.2;

constexpr Seconds kPatienceToClose = 0.25;

}  // namespace

CpuRuntime::~CpuRuntime() {
  Lock lock(mutex_);
  switch_to(nullptr);
  stop_helpers(lock);
  clear();
}

std::shared_ptr<EngineSession> CpuRuntime::open(const SessionOptions& options) {
  const Lock lock(mutex_);
  return make_session(options);
}

void CpuRuntime::stand_by(const SessionOptions& options) {
  const Lock lock(mutex_);
  if (session_) return;
  switch_to(make_session(options));
  session_->budget().measure();
  last_active_ = now();
}

std::shared_ptr<EngineSession> CpuRuntime::make_session(const SessionOptions& options) {
  auto disk = std::make_unique<DiskTier>(options.disk);
  std::erase_if(files_, [](const auto& file) { return file.expired(); });
  std::erase_if(sessions_, [](const auto& other) { return other.expired(); });
  files_.push_back(disk->file());
  auto budget = std::make_unique<RamBudget>(options.budget, options.storage_cap, storages_, memory_,
                                            options.threads);
  auto session = std::make_shared<EngineSession>(options, storages_, framework_, std::move(budget),
                                                 std::move(disk));
  sessions_.push_back(session);
  return session;
}

void CpuRuntime::switch_to(std::shared_ptr<EngineSession> session) {
  watchdog_.reset();
  Runtime::switch_to(nullptr);
  memory_.arena.set_cap(0);
  memory_.files.set_budget(kUnlimited);  // or the next watchdog would defend the last budget
  if (!session) return;
  watchdog_ = std::make_unique<Watchdog>(memory_, [this](bool shed) { return check(shed); });
  Runtime::switch_to(std::move(session));
}

void CpuRuntime::fit(Lock& lock, const std::shared_ptr<EngineSession>& session,
                     std::span<const Operand> existing) {
  operation_ended_.wait(lock, [&] { return !stopping_; });
  if (session->recomputes()) start_serving_demands();
  if (session != session_) {
    switch_to(session);
    os::trim_heap();
  }
  for (const Operand& operand : existing) {
    // A mapped one that has been read already would take the budget's room for good.
    if (resolve(operand) == nullptr &&
        os::absent_bytes(os::whole_pages(operand.bytes)) < operand.bytes.size / 2) {
      resolve(operand, true);
    }
  }
  session->stop_watching();
  release_overhead_to_enter();
  // Twice, because the edges of adopted storages and the allocator's own pages stay behind.
  for (int round = 0; round < 2; ++round) make_room_to_enter(lock, *session);
  if (watchdog_) watchdog_->wake();
}

void CpuRuntime::after_step() {
  // The program's own code runs between steps, and may hand an address to the kernel.
  storages_.finish_if([](const Storage& storage) { return storage.block->exposed(); });
  if (storages_.swapped() > 0) watchdog_->wake();
  free_orphans();
}

void CpuRuntime::close(EngineSession& session, Bytes room) {
  Lock lock(mutex_);
  if (&session == session_.get()) switch_to(nullptr);
  free_orphans();
  // Under another session's budget they load on demand.
  if (inside_) return;
  std::unique_ptr<Pause> pause;
  if (std::ranges::any_of(storages_.all(), [](const Storage& storage) {
        return storage.away() && storage.lent();
      })) {
    pause = pause_program(lock, kPatienceToClose);
  }
  for (Storage& storage : storages_.all()) {
    if (pause && pause->may_fill(storage.bytes) && storage.lent()) continue;
    storages_.finish(storage);
    if (pages(storage).file() != file_of(session)) continue;
    if (storage.state == State::kSwapped && storage.size() <= room) {
      room -= storage.size();
      load_now(storage);
    }
    if (storage.state == State::kResident) storage.block->prepare_write();  // drops its copy
  }
  pause.reset();
  rebuild_all(lock, room);
  if (!session_ && storages_.dropped() == 0) stop_helpers(lock);
}

void CpuRuntime::stop_helpers(Lock& lock) {
  join_view_sharer(lock);
  if (!session_) stop_serving_demands(lock);
}

Seconds CpuRuntime::check(bool pages_were_shed) {
  // A process that was stopped has not been idle: it goes on where it was.
  if (now() - std::exchange(last_check_, now()) > kStoppedAfter) resumed_at_ = now();
  const Lock lock(mutex_, std::try_to_lock);
  if (!lock || !session_) return kMediumPause;
  // A library that installs its own handler would take the fault on a storage for a crash.
  if (storages_.dropped() + storages_.swapped() > 0) Guard::install_handler();
  const Seconds idle = running_ > 0 ? 0 : now() - std::max(last_active_, resumed_at_);
  if (idle > kRestAfter) hints_.rest();
  if (!inside_ && idle > kIdleAfter) {
    session_->stop_watching();
    storages_.reap();
    memory_.arena.release_idle();
    if (SpillFile* file = file_of(*session_)) file->shrink();
  }
  if (!session_->watching()) {
    memory_.files.set_budget(kUnlimited);
    // Swapping frees and needs pages by turns, and faulting them in again would cost a tenth.
    if (hints_.take_activity()) last_release_ = now() - kPauseUnbound;
    if (now() - std::max(last_release_, resumed_at_) > kUnneededAfter) {
      memory_.arena.release_unneeded();
      last_release_ = now();
    }
    return kPauseUnbound;
  }

  session_->budget().measure();
  if (inside_ || running_bound_ > 0) {
    session_->evictor().relieve(pages_were_shed ? kRoomForMappedPages : 0);
    if (binds_whole_process()) ram_budget().release_if_short();
  }
  if (pages_were_shed) memory_.arena.release_idle();
  watch_private_views();
  if (ram_budget().watches_scratch()) return 2 * kShortPause;
  const Bytes room = session_->budget().limit() - storages_.resident();
  if (storages_.swapped() == 0 && room > kAmpleRoom) return kLongPause;
  if (idle >= kMediumPause) return idle < kAsleepAfter ? kShortPause : kMediumPause;
  // Code that already has an address gives no warning before it uses it.
  return storages_.swapped_with_address_taken() > 0 || session_->between_steps() ? kMediumPause
                                                                                 : kLongPause;
}

void CpuRuntime::before_fork() noexcept {
  mutex_.lock();
  storages_.finish_if([](const Storage&) { return true; });
  for (Storage& storage : storages_.all()) pages(storage).prepare_fork(storage.lent());
  // Recycling a page that the child shares would split and copy it.
  memory_.arena.release_idle();
  memory_.files.mutex_for_fork().lock();
  memory_.views.mutex_for_fork().lock();
  for (const auto& weak : files_) {
    if (auto file = weak.lock()) files_in_fork_.emplace_back(std::move(file))->before_fork();
  }
}

void CpuRuntime::after_fork(bool in_child) noexcept {
  for (const auto& file : files_in_fork_) file->after_fork(in_child);
  files_in_fork_.clear();
  memory_.views.mutex_for_fork().unlock();
  memory_.files.mutex_for_fork().unlock();
  if (in_child) {
    // The child has none of the threads that these would join, so they are left undestroyed.
    std::ignore = watchdog_.release();
    std::ignore = view_sharer_.release();
    views_shared_.reset();
    for (const auto& session : std::exchange(sessions_, {})) abandoned_.push_back(session.lock());
    session_ = nullptr;
    hints_.connect(nullptr);
    has_session_ = false;
    new (&operation_ended_) std::condition_variable;
    storages_.disconnect();
    memory_.arena.set_cap(0);
    inside_ = false;
    running_ = 0;
    running_bound_ = 0;
    recomputes_ = false;
    rebuilding_ = settings_changed_ = false;
    stopping_ = false;
    forked_ = true;
    below_.reset();
    std::ignore = demand_thread_.release();
    if (storages_.dropped() > 0) {
      start_serving_demands();
      Guard::wake();
    }
    recipes_.clear_wanted();
    // The copies on disk are the parent's, which may reuse the space of those that are not mapped.
    for (Storage& storage : storages_.all()) {
      if (storage.state == State::kResident) storage.block->prepare_write();
    }
    has_work_ = storages_.count() > 0;
  }
  mutex_.unlock();
}

}  // namespace ebbtide
