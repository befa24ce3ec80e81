// Storages whose address the program holds. A thread can wait at a guard, but a system call cannot,
// so these change their mapping only in a pause of the program.
#include "cpu/cpu_runtime.h"

namespace ebbtide {
namespace {

constexpr Seconds kPatienceToLoad = 0.02;
constexpr Seconds kPatienceToShare = 0.25;
// Growth of the process that may be stores to private views.
constexpr Bytes kSuspiciousGrowth = 8 * kMiB;

}  // namespace

// A replay reads no lent storage, and others may be waiting for it.
bool CpuRuntime::may_pause(const Operation& operation) {
  return !operation.replay && !operation.context.worker_thread;
}

bool CpuRuntime::evict_lent(Lock& lock, const Operation& operation, Seconds patience) {
  if (!session_ || !session_->mover().awaits_pause() || !may_pause(operation)) return false;
  const std::unique_ptr<Pause> pause = pause_program(lock, patience);
  return session_ && session_->mover().evict_lent(*pause);
}

// One that cannot be loaded now is used through its mapping.
void CpuRuntime::load_lent(Lock& lock, Operation& operation, Bytes extra) {
  bool any = false;
  const auto is_due = [](const Storage& storage) { return storage.must_load() && storage.lent(); };
  for_each_pinned(operation, [&](const Storage& storage) { any = any || is_due(storage); });
  if (!any || !may_pause(operation)) return;
  const std::unique_ptr<Pause> pause = pause_program(lock, kPatienceToLoad);
  // Another thread may have taken the room meanwhile.
  if (operation.bound && !find_room(lock, operation, extra)) refuse(operation);
  if (!session_ || operation.refused) return;
  for_each_pinned(operation, [&](Storage& storage) {
    if (!is_due(storage) || pause->may_fill(storage.bytes)) return;
    residency_.start_in(storage, Reason::kDemand);
    residency_.finish(storage);
  });
}

// For the watchdog. Views are private after a fork, and on a full disk.
void CpuRuntime::watch_private_views() {
  if (views_shared_ && !views_shared_->done()) return;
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
  if (std::ranges::none_of(residency_.all(), is_private)) return;
  if (!view_sharer_) view_sharer_ = std::make_unique<Stream>("ebbtide-views");
  views_shared_ = view_sharer_->submit([this] { share_private_views(); });
}

void CpuRuntime::share_private_views() {
  const auto is_due = [](const Storage& storage) {
    return storage.state == State::kSwapped && pages(storage).exposed() &&
           pages(storage).can_share_view();
  };
  Lock lock(mutex_);
  if (std::ranges::none_of(residency_.all(), is_due)) return;
  const std::unique_ptr<Pause> pause = pause_program(lock, kPatienceToShare);
  for (Storage& storage : residency_.all()) {
    if (is_due(storage) && !pause->may_fill(storage.bytes)) pages(storage).share_view();
  }
  if (!session_) return;
  session_->budget().measure();
  overhead_when_shared_ = session_->budget().overhead();
}

}  // namespace ebbtide
