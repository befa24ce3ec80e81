// Checking a replay's result against the dropped original, and reporting a mismatch.
#include "backends/device/device_backend.h"

namespace ebbtide {

void DeviceRuntime::open_checker() {
  checker_.open(static_cast<HostTier&>(session_->tier()).store());
}

void DeviceRuntime::sample_original(Storage& storage) {
  open_checker();
  // An allocation that failed in here would be taken for one that a running kernel had swallowed.
  checker_.note_original(block(storage), storage.version->recipe->replay->info().kind,
                         /*may_allocate=*/kernels_ == 0);
}

bool DeviceRuntime::matches_original(Operation& replay, const Storage& dropped, Storage& rebuilt) {
  retry_on_oom(replay, [&] {
    open_checker();
    checker_.compare(block(dropped), block(rebuilt),
                     {.name = replay.info.name, .step = session_->ended_steps() + 1});
  });
  if (!lingering_) return true;
  // Once the session is closed, there may be no later chance to report it.
  checker_.close();
  return !checker_.take_mismatch();
}

void DeviceRuntime::after_step() {
  checker_.send();
  checker_.poll();
  note_mismatch();
}

void DeviceRuntime::confirm_replays() {
  Lock lock(mutex_);
  if (const DeviceEventPtr arrival = checker_.send()) {
    lock.unlock();
    if (!arrival->reached()) arrival->synchronize();
    lock.lock();
    checker_.poll();
  }
  note_mismatch();
  if (lost_) std::rethrow_exception(std::exchange(lost_, nullptr));
}

void DeviceRuntime::note_mismatch() {
  const std::optional<ReplayChecker::Replayed> wrong = checker_.take_mismatch();
  if (!wrong || lost_) return;
  lost_ = std::make_exception_ptr(std::runtime_error(
      "ebbtide: a tensor that was dropped cannot be recomputed: " + std::string(wrong->name) +
      " gave another result than in the forward pass. That was in step " +
      std::to_string(wrong->step) +
      " of the session, and the device has used the result, so gradients and weights from that "
      "step on may be wrong. Resume from an earlier checkpoint, with recompute=False or "
      "--no-recompute."));
}

}  // namespace ebbtide
