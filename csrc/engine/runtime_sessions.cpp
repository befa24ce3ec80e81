// The runtime as a whole: which session is current, and its steps.
#include <algorithm>

#include "base/log.h"
#include "engine/engine.h"
#include "engine/refusal.h"

namespace ebbtide {

void Runtime::clear() {
  while (!storages_.all().empty()) storages_.remove(storages_.all().back());
}

void Runtime::switch_to(std::shared_ptr<EngineSession> session) {
  storages_.finish_if([](const Storage&) { return true; });
  if (session_) session_->stop_watching();
  storages_.disconnect();
  session_ = std::move(session);
  inside_ = false;
  for (Storage& storage : storages_.all()) {
    storage.counted = !session_ || !session_->counts_only_its_own();
    if (storage.unmovable == UnmovableReason::kNone ||
        storage.unmovable == UnmovableReason::kOutside) {
      storages_.set_unmovable(storage, storage.usual_unmovable());
    }
  }
  if (session_) session_->connect();
  hints_.connect(session_.get());
  has_session_ = session_ != nullptr;
  recomputes_ = session_ && session_->recomputes() && stock_kernels_;
  has_work_ = session_ || storages_.count() > 0;
  operation_ended_.notify_all();
}

void Runtime::enter(const std::shared_ptr<EngineSession>& session,
                    std::span<const Operand> existing) {
  Lock lock(mutex_);
  fit(lock, session, existing);
  if (session != session_) return;
  inside_ = true;
  stepped_in_block_ = false;
  session->train_on_this_thread();
  session->start_watching();
}

void Runtime::make_room_to_enter(Lock& lock, EngineSession& session) {
  Operation nothing(entering());
  session.budget().measure();
  if (!find_room(lock, nothing, 0)) {
    throw refusal(session, {.what = entering(), .stranded = session.evictor().stranded()});
  }
}

void Runtime::leave(EngineSession& session) {
  const Lock lock(mutex_);
  if (&session != session_.get() || !inside_) return;
  storages_.finish_if([](const Storage&) { return true; });
  // What follows an optimizer's step is no step of its own, unless it did real work.
  if (!stepped_in_block_ || session.step_has_operators()) {
    session.end_step(/*worth_recording=*/!stepped_in_block_);
  }
  session.stop_watching();
  inside_ = false;
  last_active_ = now();
}

Bytes Runtime::end_step(EngineSession& session) {
  const Lock lock(mutex_);
  if (&session != session_.get()) return 0;
  stepped_in_block_ = true;
  recipes_.forget_unused_foreign();
  discard_snapshots();
  for (Storage& storage : storages_.all()) storage.unrecorded = 0;
  session.train_on_this_thread();
  after_step();
  return session.end_step();
}

void Runtime::rebuild_all(Lock& lock, Bytes room) {
  std::vector<std::shared_ptr<Version>> dropped;
  for (const Storage& storage : storages_.all()) {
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
}

void Runtime::abandon_transfers() {
  const Lock lock(mutex_);
  storages_.interrupt_all();
}

Stats Runtime::stats(EngineSession& session) {
  const Lock lock(mutex_);
  if (&session == session_.get()) storages_.reap();
  return session.stats();
}

bool Runtime::replaying(EngineSession& session) {
  const Lock lock(mutex_);
  return session.schedule().replaying();
}

std::optional<std::pair<Trace, Limits>> Runtime::unplanned_step(EngineSession& session) {
  const Lock lock(mutex_);
  PlanCache& plan_cache = session.schedule().plan_cache();
  if (plan_cache.empty()) return std::nullopt;
  const KnownStep& known = plan_cache.steps().front();
  if (!known.plans.empty()) return std::nullopt;
  return std::pair(known.trace, known.limits);
}

std::shared_ptr<const StepRecord> Runtime::last_record(EngineSession& session) {
  const Lock lock(mutex_);
  return session.record();
}

void Runtime::set_plan(EngineSession& session, Hash structure, Plan plan) {
  const Lock lock(mutex_);
  session.schedule().plan_cache().set_plan(structure, std::move(plan));
}

}  // namespace ebbtide
