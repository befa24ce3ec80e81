// A device as a whole: entering and closing its sessions.
#include "backends/device/device_backend.h"
#include "base/log.h"
#include "engine/refusal.h"

namespace ebbtide {

DeviceRuntime::~DeviceRuntime() {
  const Lock lock(mutex_);
  switch_to(nullptr);
  clear();
}

std::shared_ptr<EngineSession> DeviceRuntime::open(const SessionOptions& options) {
  const Lock lock(mutex_);
  return make_session(options, true);
}

std::shared_ptr<EngineSession> DeviceRuntime::make_session(const SessionOptions& options,
                                                           bool tuned) {
  return std::make_shared<EngineSession>(
      options, storages_, framework_,
      std::make_unique<DeviceBudget>(options.budget, options.storage_cap, storages_, device_,
                                     kernels_),
      std::make_unique<HostTier>(device_, options, tuned));
}

void DeviceRuntime::switch_to(std::shared_ptr<EngineSession> session) {
  checker_.close();
  note_mismatch();
  Runtime::switch_to(std::move(session));
  lingering_ = false;
  streams_.clear();
  costs_.clear();
  defragmenter_.restart();
  if (!session_) return;
  try {
    if (session_->recomputes()) open_checker();
  } catch (const NoRoom&) {
    // The device is full. The first drop tries again.
  }
  budget().measure_fully();
  link().before_allocating([this](Bytes size) { make_hole(size); });
}

void DeviceRuntime::stand_by(const SessionOptions& options) {
  const Lock lock(mutex_);
  linger(options);
}

void DeviceRuntime::linger(const SessionOptions& options) {
  if (!session_) {
    switch_to(make_session(options, false));
    lingering_ = true;
    recomputes_ = false;
  }
  last_needed_ = last_active_ = now();
}

bool DeviceRuntime::rest() {
  constexpr Seconds kIdleAfter = 0.5;
  const Lock lock(mutex_);
  if (lingering_ && running_ == 0 && kernels_ == 0 && now() - last_active_ > kIdleAfter) {
    storages_.finish_if([](const Storage& storage) { return storage.state == State::kLeaving; });
    link().narrow();
    static_cast<HostTier&>(session_->tier()).trim();
  }
  return lingering_;
}

void DeviceRuntime::attend(const std::shared_ptr<EngineSession>& session) {
  const Lock lock(mutex_);
  if (session != session_) switch_to(session);
}

void DeviceRuntime::fit(Lock& lock, const std::shared_ptr<EngineSession>& session,
                        std::span<const Operand> /*existing*/) {
  if (session != session_) switch_to(session);
  after_step();  // of the last block
  session->stop_watching();
  budget().reset_overhead();
  budget().measure_fully();
  make_room_to_enter(lock, *session);
  // A cap binds only new reservations, and one block keeps its whole segment reserved.
  const auto fits = [&] { return device_.memory().reserved <= session->budget().total(); };
  if (!fits()) device_.empty_cache();
  if (fits()) return;
  session->evictor().evict_all();
  device_.empty_cache();
  if (fits()) return;
  session->budget().measure();
  const DeviceMemory memory = device_.memory();
  throw refusal(*session, {.what = entering(),
                           .allowance = memory.reserved - memory.allocated,
                           .stranded = session->evictor().stranded()});
}

void DeviceRuntime::close(EngineSession& session, Bytes room) {
  Lock lock(mutex_);
  if (&session != session_.get() || lingering_) return;
  checker_.close();
  note_mismatch();
  // Held back, or a replay below would throw it.
  const std::exception_ptr wrong_replay = std::exchange(lost_, nullptr);
  hand_back(lock, session, room);
  if (wrong_replay) std::rethrow_exception(wrong_replay);
}

void DeviceRuntime::hand_back(Lock& lock, EngineSession& session, Bytes room) {
  lingering_ = true;
  recomputes_ = false;
  session.stop_watching();
  storages_.finish_if([](const Storage&) { return true; });
  try {
    link().stop_grouping();
    for (Storage& storage : storages_.all()) {
      if (storage.state != State::kSwapped || storage.unmovable == UnmovableReason::kBelow)
        continue;
      if (storage.size() > room) continue;
      room -= storage.size();
      load_now(storage);
    }
  } catch (const std::exception& error) {
    log_debug("left swapped until it is used: ", error.what());
  }
  rebuild_all(lock, room);
  if (&session != session_.get()) return;
  for (auto next = storages_.all().begin(); next != storages_.all().end();) {
    Storage& storage = *next++;
    if (may_give_back(storage)) give_back(storage);
  }
  stop_lingering_if_idle(0);
}

void DeviceRuntime::stop_lingering_if_idle(Seconds patience) {
  if (!lingering_) return;
  if (storages_.count() > 0 || running_ > 0) {
    last_needed_ = now();
  } else if (now() - last_needed_ >= patience) {
    switch_to(nullptr);
  }
}

}  // namespace ebbtide
