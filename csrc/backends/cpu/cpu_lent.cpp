// Storages whose address the program holds. A thread can wait at a guard, but a system call cannot,
// so these change their mapping only in a pause of the program.
#include "backends/cpu/cpu_backend.h"

namespace ebbtide {
namespace {

constexpr Seconds kPatienceToShare = 0.25;
// Growth of the process that may be stores to private views.
constexpr Bytes kSuspiciousGrowth = 8 * kMiB;

}  // namespace

bool CpuRuntime::evict_lent(Lock& lock, const Operation& operation, Seconds patience) {
  if (!session_ || !session_->evictor().awaits_pause() || !may_wait_for_program(operation))
    return false;
  const std::unique_ptr<Pause> pause = pause_program(lock, patience);
  return session_ && session_->evictor().evict_lent(*pause);
}

bool CpuRuntime::evict_for_replay(Lock& lock, const Operation& asker) {
  return evict_lent(lock, asker, kLastPatience);
}

// One that cannot be loaded now is used through its mapping.
void CpuRuntime::load_lent(Lock& lock, Operation& operation, Bytes extra) {
  const auto is_due = [](const Storage& storage) { return storage.must_load() && storage.lent(); };
  bool any = false;
  for_each_pinned(operation, [&](const Storage& storage) { any = any || is_due(storage); });
  if (!any || !may_wait_for_program(operation)) return;
  std::unique_ptr<Pause> pause = pause_program(lock, kBriefPatience);
  for_each_pinned(operation, [&](Storage& storage) {
    if (!session_ || !is_due(storage) || pause->may_fill(storage.bytes)) return;
    // Another thread may have taken the room meanwhile, and cannot be waited for in a pause.
    if (operation.bound && !try_room(storage.size())) return;
    storages_.start_in(storage, Reason::kDemand);
    storages_.finish(storage);
  });
  pause.reset();
  // The lock was released for the pause, so the room that the caller found may be gone.
  if (operation.bound && !find_room(lock, operation, extra)) refuse(operation);
}

void CpuRuntime::stop_sharing_views() {
  Lock lock(mutex_);
  exiting_ = true;
  join_view_sharer(lock);
}

void CpuRuntime::join_view_sharer(Lock& lock) {
  std::unique_ptr<WorkQueue> sharer = std::move(view_sharer_);
  lock.unlock();
  sharer.reset();
  lock.lock();
}

// For the watchdog. Views are private after a fork, and on a full disk.
void CpuRuntime::watch_private_views() {
  if (exiting_ || (views_shared_ && !views_shared_->done())) return;
  const Bytes overhead = session_->budget().overhead();
  overhead_when_shared_ = std::min(overhead_when_shared_, overhead);
  SpillFile* file = file_of(*session_);
  const bool fork_ended = file != nullptr && file->take_end_of_fork();
  if (!fork_ended && overhead - overhead_when_shared_ < kSuspiciousGrowth) return;
  overhead_when_shared_ = overhead;
  const auto is_private = [](const Storage& storage) {
    return storage.state == State::kSwapped && pages(storage).exposed() &&
           pages(storage).view_is_private();
  };
  if (std::ranges::none_of(storages_.all(), is_private)) return;
  if (!view_sharer_) view_sharer_ = std::make_unique<WorkQueue>("ebbtide-views");
  views_shared_ = view_sharer_->submit([this] { share_private_views(); });
}

void CpuRuntime::share_private_views() {
  const auto is_due = [](const Storage& storage) {
    return storage.state == State::kSwapped && pages(storage).exposed() &&
           pages(storage).can_share_view();
  };
  Lock lock(mutex_);
  if (std::ranges::none_of(storages_.all(), is_due)) return;
  const std::unique_ptr<Pause> pause = pause_program(lock, kPatienceToShare);
  for (Storage& storage : storages_.all()) {
    if (is_due(storage) && !pause->may_fill(storage.bytes)) pages(storage).share_view();
  }
  if (!session_) return;
  session_->budget().measure();
  overhead_when_shared_ = session_->budget().overhead();
}

}  // namespace ebbtide
