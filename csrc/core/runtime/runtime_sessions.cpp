// The runtime as a whole: which session is current, and its steps.
#include <algorithm>

#include "runtime/log.h"
#include "runtime/refusal.h"
#include "runtime/runtime.h"

namespace ebbtide {

void Runtime::clear() {
  while (!residency_.all().empty()) residency_.remove(residency_.all().back());
}

void Runtime::switch_to(std::shared_ptr<Session> session) {
  residency_.finish_if([](const Storage&) { return true; });
  if (session_) session_->stop_watching();
  residency_.disconnect();
  session_ = std::move(session);
  inside_ = false;
  for (Storage& storage : residency_.all()) {
    storage.counted = !session_ || !session_->counts_only_its_own();
    if (storage.anchor == Anchor::kNone || storage.anchor == Anchor::kOutside) {
      residency_.set_anchor(storage, storage.usual_anchor());
    }
  }
  if (session_) session_->connect();
  orders_.connect(session_.get());
  has_session_ = session_ != nullptr;
  recomputes_ = session_ && session_->recomputes() && stock_kernels_;
  has_work_ = session_ || residency_.count() > 0;
  operation_ended_.notify_all();
}

void Runtime::enter(const std::shared_ptr<Session>& session, std::span<const Operand> existing) {
  Lock lock(mutex_);
  fit(lock, session, existing);
  if (session != session_) return;
  inside_ = true;
  stepped_in_block_ = false;
  session->train_on_this_thread();
  session->start_watching();
}

void Runtime::make_room_to_enter(Lock& lock, Session& session) {
  Operation nothing(entering());
  session.budget().measure();
  if (!find_room(lock, nothing, 0)) {
    throw refusal(session, {.what = entering(), .stranded = session.mover().stranded()});
  }
}

void Runtime::leave(Session& session) {
  const Lock lock(mutex_);
  if (&session != session_.get() || !inside_) return;
  residency_.finish_if([](const Storage&) { return true; });
  // What follows an optimizer's step is no step of its own, unless it did real work.
  if (!stepped_in_block_ || session.step_has_operators()) {
    session.end_step(/*worth_recording=*/!stepped_in_block_);
  }
  session.stop_watching();
  inside_ = false;
  last_active_ = now();
}

Bytes Runtime::end_step(Session& session) {
  const Lock lock(mutex_);
  if (&session != session_.get()) return 0;
  stepped_in_block_ = true;
  recipes_.let_go_of_foreign();
  discard_snapshots();
  for (Storage& storage : residency_.all()) storage.unrecorded = 0;
  session.train_on_this_thread();
  after_step();
  return session.end_step();
}

void Runtime::rebuild_all(Lock& lock, Bytes room) {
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
}

void Runtime::abandon_transfers() {
  const Lock lock(mutex_);
  residency_.interrupt_all();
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
  Repertoire& repertoire = session.schedule().repertoire();
  if (repertoire.empty()) return std::nullopt;
  const KnownStep& known = repertoire.steps().front();
  if (!known.courses.empty()) return std::nullopt;
  return std::pair(known.trace, known.limits);
}

std::shared_ptr<const StepRecord> Runtime::last_record(Session& session) {
  const Lock lock(mutex_);
  return session.record();
}

void Runtime::set_plan(Session& session, Hash structure, Plan plan) {
  const Lock lock(mutex_);
  session.schedule().repertoire().set_plan(structure, std::move(plan));
}

}  // namespace ebbtide
