// The runtime as a whole: which session is current, the watchdog's checks, and forks.
#include <algorithm>

#include "runtime/log.h"
#include "runtime/refusal.h"
#include "runtime/runtime.h"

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

// Cached pages of the spill file can be mapped faster than the watchdog wakes.
constexpr Bytes kRoomForMappedPages = 64 * kMiB;

// Outside the block, memory and disk space that stay unused this long go back to the system.
constexpr Seconds kIdleAfter = 0.5;

}  // namespace

Runtime::~Runtime() {
  Lock lock(mutex_);
  switch_to(nullptr);
  stop_serving_demands(lock);
}

std::shared_ptr<Session> Runtime::open(const SessionOptions& options) {
  const Lock lock(mutex_);
  auto session = std::make_shared<Session>(options, residency_, memory_, framework_);
  std::erase_if(files_, [](const auto& file) { return file.expired(); });
  std::erase_if(sessions_, [](const auto& other) { return other.expired(); });
  files_.push_back(session->disk().shared_file());
  sessions_.push_back(session);
  return session;
}

void Runtime::switch_to(std::shared_ptr<Session> session) {
  watchdog_.reset();
  residency_.finish_if([](const Storage&) { return true; });
  if (session_) session_->stop_watching();
  residency_.connect(nullptr, nullptr);
  session_ = nullptr;
  recomputes_ = false;
  inside_ = false;
  memory_.arena.set_cap(0);
  operation_ended_.notify_all();
  if (session) {
    watchdog_ =
        std::make_unique<Watchdog>(memory_.views, [this](bool shed) { return check(shed); });
    session_ = std::move(session);
    session_->connect();
    recomputes_ = session_->recomputes();
  }
  has_work_ = session_ || residency_.count() > 0;
}

void Runtime::enter(const std::shared_ptr<Session>& session, std::span<const Operand> existing) {
  Lock lock(mutex_);
  operation_ended_.wait(lock, [&] { return !stopping_; });
  if (session->recomputes()) start_serving_demands();
  if (session != session_) {
    switch_to(session);
    os::trim_heap();
  }
  for (const Operand& operand : existing) resolve(operand);
  session->stop_watching();
  static const OperatorInfo kEntering{.name = "this process"};
  Operation nothing(kEntering);
  // Twice, because the edges of adopted storages and the allocator's own pages stay behind.
  for (int round = 0; round < 2; ++round) {
    session->measure();
    if (!make_room(lock, 0, nothing)) {
      throw refusal(*session, {.what = kEntering, .stranded = session->mover().stranded()});
    }
  }
  finish_lent_transfers();
  if (session != session_) return;
  inside_ = true;
  stepped_in_block_ = false;
  session->train_on_this_thread();
  session->start_watching();
  watchdog_->wake();
}

void Runtime::leave(Session& session) {
  const Lock lock(mutex_);
  if (&session != session_.get() || !inside_) return;
  residency_.finish_if([](const Storage&) { return true; });
  // What follows an optimizer's step is no step of its own, unless it did real work.
  if (!stepped_in_block_ || session.step_has_operators()) session.end_step();
  session.stop_watching();
  inside_ = false;
  last_active_ = now();
}

Bytes Runtime::end_step(Session& session) {
  const Lock lock(mutex_);
  if (&session != session_.get()) return 0;
  stepped_in_block_ = true;
  recipes_.let_go_of_foreign();
  session.train_on_this_thread();
  if (residency_.swapped() > 0) watchdog_->wake();
  return session.end_step();
}

void Runtime::close(Session& session, Bytes room) {
  Lock lock(mutex_);
  if (&session == session_.get()) switch_to(nullptr);
  // Under another session's budget they load on demand.
  if (inside_) return;
  for (Storage& storage : residency_.all()) {
    residency_.finish(storage);
    if (storage.block->file() != session.disk().file()) continue;
    if (storage.state == State::kSwapped && storage.size() <= room) {
      room -= storage.size();
      residency_.load_now(storage);
    }
    if (storage.state == State::kResident) storage.block->prepare_write();  // drops its copy
  }
  std::vector<std::shared_ptr<Version>> dropped;
  for (const Storage& storage : residency_.all()) {
    if (storage.state != State::kDropped || storage.size() > room) continue;
    room -= storage.size();
    dropped.push_back(storage.version);
  }
  static const OperatorInfo kClosing{.name = "Closing the session"};
  Operation closing(kClosing);
  try {
    rebuild(lock, closing, dropped);
  } catch (const std::exception& error) {
    log_debug("left dropped until it is used: ", error.what());
  }
  if (!session_ && residency_.dropped() == 0) stop_serving_demands(lock);
}

Stats Runtime::stats(Session& session) {
  const Lock lock(mutex_);
  if (&session == session_.get()) residency_.reap();
  return session.stats();
}

bool Runtime::replaying(Session& session) {
  const Lock lock(mutex_);
  return session.schedule().replaying();
}

std::optional<std::pair<Trace, Limits>> Runtime::unplanned_step(Session& session) {
  const Lock lock(mutex_);
  const KnownStep* known = session.schedule().repertoire().unplanned();
  if (known == nullptr) return std::nullopt;
  return std::pair(known->trace, known->limits);
}

void Runtime::set_plan(Session& session, Hash structure, Plan plan) {
  const Lock lock(mutex_);
  session.schedule().repertoire().set_plan(structure, std::move(plan));
}

Seconds Runtime::check(bool pages_were_shed) {
  const Lock lock(mutex_, std::try_to_lock);
  if (!lock || !session_) return kMediumPause;
  // A library that installs its own handler would take the fault on a dropped storage for a crash.
  if (residency_.dropped() > 0) Guard::install_handler();
  const Seconds idle = running_ > 0 ? 0 : now() - last_active_;
  if (!inside_ && idle > kIdleAfter) {
    session_->stop_watching();
    residency_.reap();
    memory_.arena.release_idle();
    if (SpillFile* file = session_->disk().file()) file->shrink();
  }
  if (!session_->watching()) return kPauseUnbound;

  session_->measure();
  if (inside_ || running_bound_ > 0) {
    session_->mover().relieve(pages_were_shed ? kRoomForMappedPages : 0);
  }
  if (pages_were_shed) memory_.arena.release_idle();
  const Bytes room = session_->budget().limit() - residency_.resident();
  if (residency_.swapped() == 0 && room > kAmpleRoom) return kLongPause;
  if (idle >= kMediumPause) return idle < kAsleepAfter ? kShortPause : kMediumPause;
  // Code that already has an address gives no warning before it uses it.
  return residency_.swapped_with_address_taken() > 0 || session_->between_steps() ? kMediumPause
                                                                                  : kLongPause;
}

void Runtime::before_fork() noexcept {
  mutex_.lock();
  residency_.finish_if([](const Storage&) { return true; });
  for (Storage& storage : residency_.all()) storage.block->prepare_fork(storage.lent());
  // Recycling a page that the child shares would split and copy it.
  memory_.arena.release_idle();
  memory_.views.mutex_for_fork().lock();
  for (const auto& weak : files_) {
    if (auto file = weak.lock()) files_in_fork_.emplace_back(std::move(file))->before_fork();
  }
}

void Runtime::after_fork(bool in_child) noexcept {
  for (const auto& file : files_in_fork_) file->after_fork(in_child);
  files_in_fork_.clear();
  memory_.views.mutex_for_fork().unlock();
  if (in_child) {
    // The child has none of the threads that these would join, so they are left undestroyed.
    std::ignore = watchdog_.release();
    for (const auto& session : std::exchange(sessions_, {})) abandoned_.push_back(session.lock());
    session_ = nullptr;
    new (&operation_ended_) std::condition_variable;
    residency_.connect(nullptr, nullptr);
    memory_.arena.set_cap(0);
    inside_ = false;
    running_ = 0;
    running_bound_ = 0;
    recomputes_ = false;
    rebuilding_ = false;
    stopping_ = false;
    forked_ = true;
    std::ignore = demand_thread_.release();
    if (residency_.dropped() > 0) {
      start_serving_demands();
      Guard::wake();
    }
    recipes_.clear_wanted();
    has_work_ = residency_.count() > 0;
  }
  mutex_.unlock();
}

}  // namespace ebbtide
