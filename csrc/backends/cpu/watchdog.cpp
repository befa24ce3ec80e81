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

}  // namespace

Watchdog::Watchdog(Memory& memory, std::function<Seconds(bool)> check)
    : views_(memory.views),
      files_(memory.files),
      check_(std::move(check)),
      file_backed_(process_.read().file_backed),
      thread_([this] { run(); }) {}

Watchdog::~Watchdog() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  wake_.notify_one();
  thread_.join();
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
      pause = check_(shed_data_pages() || shed);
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

// Returns whether the reader is so fast that storages must leave it room.
bool Watchdog::shed_data_pages() {
  const MemoryUse before = process_.read();
  if (!files_.relieve(process_, before)) return false;
  alert_until_ = std::max<Seconds>(alert_until_, now() + kAlertForData);
  return std::abs(files_.unclaimed(before) - files_.unclaimed(process_.read())) >= kMuchData;
}

bool Watchdog::shed_mapped_pages() {
  const Bytes before = process_.read().file_backed;
  file_backed_ = views_.take_own_mapping() ? before : std::min(file_backed_, before);
  if (before - file_backed_ < kMostMapped) return false;
  views_.drop_pages();
  const Bytes after = process_.read().file_backed;
  // A fast reader has mapped more meanwhile, so only a shedding that finds nothing proves that the
  // growth was code or other files.
  if (after >= before && now() >= alert_until_) file_backed_ = after;
  if (after >= before) return false;
  alert_until_ = now() + kAlertFor;
  left_in_cache_ += before - after;
  if (left_in_cache_ >= kMostCached && (!cache_dropped_ || cache_dropped_->done())) {
    cache_dropped_ = cache_dropper_.submit([this] { views_.drop_cache(); });
    left_in_cache_ = 0;
  }
  return true;
}

}  // namespace ebbtide
