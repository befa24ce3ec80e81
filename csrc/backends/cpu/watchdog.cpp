#include "backends/cpu/watchdog.h"

#include <algorithm>
#include <cstdlib>

#include "base/log.h"
#include "os/helper_thread.h"

namespace ebbtide {
namespace {

constexpr Bytes kMostMapped = 3 * kMiB;
// Dropping the cache also drops what was read ahead, so it is done less often.
constexpr Bytes kMostCached = 64 * kMiB;
constexpr Bytes kMuchData = 8 * kMiB;
constexpr Seconds kPauseWhileMapping = 0.0002;
constexpr Seconds kPauseBesideData = 0.001;
constexpr Seconds kAlertFor = 0.1;
constexpr Seconds kAlertForData = 0.005;

// Each wake-up takes a core from the computation for a moment, and while operators keep coming,
// they measure the process themselves.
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
// After this long with no operator, hinted swaps no longer wait for those who hold the storages.
constexpr Seconds kRestAfter = 0.2;

}  // namespace

void Watchdog::start() {
  process_ = std::make_unique<ProcessMemory>();
  file_backed_ = process_->read().file_backed;
  cache_dropper_ = std::make_unique<WorkQueue>("ebbtide-cache");
  stopping_ = false;
  thread_ = std::thread([this] { run(); });
}

void Watchdog::stop() {
  if (!thread_.joinable()) return;
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  wake_.notify_one();
  thread_.join();
  cache_dropper_.reset();
  process_.reset();
}

void Watchdog::wake() {
  {
    const std::lock_guard lock(mutex_);
    woken_ = true;
  }
  wake_.notify_one();
}

void Watchdog::alert() {
  alert_until_ = now() + kAlertFor;
  wake();
}

void Watchdog::run() {
  become_helper_thread("ebbtide-watch");
  std::unique_lock lock(mutex_);
  while (!stopping_) {
    woken_ = false;
    lock.unlock();
    Seconds pause = 0.1;
    try {
      const bool shed = shed_mapped_pages();
      pause = check(shed_data_pages() || shed);
      // Reading a data set comes between operators, with no warning.
      if (files_.in_use()) pause = std::min(pause, kPauseBesideData);
    } catch (const std::exception& error) {
      log_debug("the watchdog could not act: ", error.what());
    }
    if (now() < alert_until_) pause = kPauseWhileMapping;
    lock.lock();
    wake_.wait_for(lock, std::chrono::duration<Seconds>(pause),
                   [&] { return stopping_ || woken_; });
  }
}

Seconds Watchdog::check(bool pages_were_shed) {
  // A process that was stopped has not been idle: it goes on where it was.
  if (now() - std::exchange(last_check_, now()) > kStoppedAfter) resumed_at_ = now();
  Engine& engine = context_.engine;
  const std::unique_lock held(engine.lock(), std::try_to_lock);
  if (!held) return kMediumPause;
  // A library that installs its own handler would take the fault on a storage for a crash.
  if (engine.storages().dropped() + engine.storages().swapped() > 0) Guard::install_handler();

  const Seconds idle = std::min(engine.ops().idle_seconds(), now() - resumed_at_);
  if (idle > kRestAfter) engine.hints().rest();
  if (engine.phase() != Engine::Phase::kEntered && idle > kIdleAfter) {
    engine.session().stop_watching();
    engine.storages().reap();
    context_.memory().arena.release_idle();
    if (const auto& file = context_.session->disk.file()) file->shrink();
  }
  if (engine.session().watching()) return hold_budget(pages_were_shed, idle);
  files_.set_budget(kUnlimited);
  release_unneeded_pages();
  return kPauseUnbound;
}

Seconds Watchdog::hold_budget(bool pages_were_shed, Seconds idle) {
  Engine& engine = context_.engine;
  const StorageTable& storages = engine.storages();
  RamBudget& budget = context_.budget();
  budget.measure();
  if (engine.phase() == Engine::Phase::kEntered || engine.ops().any_bound()) {
    engine.evictor().relieve(pages_were_shed ? kRoomForMappedPages : 0);
    if (budget.binds_whole_process()) budget.release_if_short();
  }
  if (pages_were_shed) context_.memory().arena.release_idle();
  private_views_.check();

  if (budget.watches_scratch()) return 2 * kShortPause;
  if (storages.swapped() == 0 && budget.limit() - storages.resident() > kAmpleRoom)
    return kLongPause;
  if (idle >= kMediumPause) return idle < kAsleepAfter ? kShortPause : kMediumPause;
  // Code that already has an address gives no warning before it uses it.
  const bool may_be_touched =
      storages.swapped_with_address_taken() > 0 || engine.session().between_steps();
  return may_be_touched ? kMediumPause : kLongPause;
}

void Watchdog::release_unneeded_pages() {
  // Swapping frees and needs pages by turns, and faulting them in again would cost a tenth.
  if (context_.engine.hints().take_activity()) last_release_ = now() - kPauseUnbound;
  if (now() - std::max(last_release_, resumed_at_) <= kUnneededAfter) return;
  context_.memory().arena.release_unneeded();
  last_release_ = now();
}

// Returns whether the reader is so fast that storages must leave it room.
bool Watchdog::shed_data_pages() {
  const MemoryUse before = process_->read();
  if (!files_.relieve(*process_, before)) return false;
  alert_until_ = std::max<Seconds>(alert_until_, now() + kAlertForData);
  return std::abs(files_.unclaimed(before) - files_.unclaimed(process_->read())) >= kMuchData;
}

bool Watchdog::shed_mapped_pages() {
  const Bytes before = process_->read().file_backed;
  file_backed_ = views_.take_own_mapping() ? before : std::min(file_backed_, before);
  if (before - file_backed_ < kMostMapped) return false;
  views_.drop_pages();
  const Bytes after = process_->read().file_backed;
  // A fast reader has mapped more meanwhile, so only a shedding that finds nothing proves that the
  // growth was code or other files.
  if (after >= before && now() >= alert_until_) file_backed_ = after;
  if (after >= before) return false;
  alert_until_ = now() + kAlertFor;
  left_in_cache_ += before - after;
  if (left_in_cache_ >= kMostCached && (!cache_dropped_ || cache_dropped_->done())) {
    cache_dropped_ = cache_dropper_->submit([this] { views_.drop_cache(); });
    left_in_cache_ = 0;
  }
  return true;
}

}  // namespace ebbtide
