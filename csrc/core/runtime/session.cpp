#include "runtime/session.h"

#include <algorithm>

namespace ebbtide {
namespace {

// A loop that never ends a step has its trace cut here, so that it stays bounded. With its plan
// and the planner's drafts, a trace takes about 1 KiB an operator.
Bytes longest_trace(Bytes budget) {
  return std::clamp<Bytes>(budget / (32 * kKiB), 25'000, 200'000);
}

constexpr Bytes kEntriesPerOperator = 4;
constexpr Hash kOpaqueKind = 1;

// Most plans are made in less, and a step that starts with its plan need not catch up.
constexpr Seconds kPatienceAtStart = 0.002;

// An operator on another thread may end in a later step, or under another session.
std::atomic<std::uint64_t> last_step_serial{0};

Seconds advance(Seconds& mark, Seconds to) { return to - std::exchange(mark, to); }

}  // namespace

Session::Session(const SessionOptions& options, Residency& residency, Framework& framework,
                 std::unique_ptr<Budget> budget, std::unique_ptr<Tier> tier)
    : residency_(residency),
      framework_(framework),
      recompute_(options.recompute),
      only_its_own_(options.only_its_own),
      tier_(std::move(tier)),
      budget_(std::move(budget)),
      journal_(tier_->link(), options.observer),
      schedule_(options.plans_itself),
      mover_(residency, schedule_, *budget_, *tier_, journal_) {}

void Session::connect() {
  residency_.connect(&tier_->link(), &step_, &journal_);
  // Their stamps were made on another clock.
  for (Storage& storage : residency_.all()) storage.facts.born = 0;
  schedule_.recorder().finish();
  journal_.close();
  step_serial_ = ++last_step_serial;
  step_started_ = op_open_ = false;
  timings_.clear();
}

void Session::start_watching() {
  if (std::exchange(watching_, true)) return;
  budget_->restart();
  budget_->measure();
  residency_.take_peak();
}

void Session::stop_watching() {
  if (watching_) collect();
  watching_ = false;
}

void Session::start_step() {
  step_started_ = true;
  std::vector<StorageFacts> live;
  std::vector<StorageId> away;
  for (const Storage& storage : residency_.all()) {
    if (storage.traced()) live.push_back(storage.facts);
    if (!storage.takes_memory()) away.push_back(storage.id());
  }
  journal_.open(std::move(away), kEntriesPerOperator * longest_trace(budget_->total()));
  schedule_.start_step(std::move(live));
  mover_.reconsider_loads();
  mover_.follow_plan(kPatienceAtStart);
  last_op_end_ = work_clock();
}

void Session::trace_begin(Operation& operation, std::span<Storage* const> arguments,
                          std::span<const Operand> operands) {
  Recorder& recorder = schedule_.recorder();
  // A device's thread and the training thread can be in one backward pass at once.
  const bool trainer = operation.bound && !operation.context.worker_thread && !op_open_ &&
                       (operation.context.for_trainer || std::this_thread::get_id() == trainer_);
  const Bytes longest = longest_trace(budget_->total());
  if (recorder.trace().size() >= longest || std::ssize(recorder.trace().slots) >= 2 * longest) {
    step_was_cut_ = true;
    finish_trace();
  }
  if (trainer && !step_started_) start_step();

  const Hash region = operation.context.opaque_region;
  if (trainer && std::exchange(opaque_region_, region) != region && region != 0) {
    schedule_.begin_op("skip_offload", kOpaqueKind, {});
    schedule_.end_op({});
    journal_.begin_operator();
    end_journal_operator();
  }
  if (!trainer || region != 0) {
    for (const Storage* storage : arguments) {
      if (operation.bound && storage != nullptr && storage->traced()) {
        recorder.note_hidden_use(storage->facts);
      }
    }
    return;
  }

  std::vector<StorageId> ids;
  for (const Storage* storage : arguments) {
    if (storage != nullptr && storage->anchor == Anchor::kNone) ids.push_back(storage->id());
  }
  const bool roles_changed = schedule_.begin_op(operation.info.name, operation.info.kind, ids);
  for (std::size_t i = 0; i < arguments.size(); ++i) {
    if (arguments[i] == nullptr || arguments[i]->anchor != Anchor::kNone) continue;
    recorder.add_use(arguments[i]->facts, operands[i].writes);
  }
  if (roles_changed) mover_.reconsider_loads();
  operation.traced_in = step_serial_;
  operation.traced_as = journal_.begin_operator();
  op_open_ = true;
}

void Session::trace_end(const Operation& operation, std::span<Storage* const> created,
                        std::optional<Seconds> replay_seconds) {
  if (operation.bound) {
    const Bytes fixed = residency_.anchored() - residency_.outside();
    largest_need_ = std::max(largest_need_, operation.need() + fixed);
  }
  if (operation.traced_in != step_serial_) return;
  op_open_ = false;
  Recorder& recorder = schedule_.recorder();
  if (operation.timing) {
    timings_.resize(recorder.trace().size());
    timings_.back() = operation.timing;
  }
  std::vector<StorageFacts> results;
  Bytes scratch = operation.peak_allocated;
  for (const Storage* storage : created) {
    recorder.add_use(storage->facts, true);
    trace_droppable(*storage);
    results.push_back(storage->facts);
    scratch -= storage->size();
  }
  const Seconds time = work_clock();
  recorder.end_op(std::max(time - last_op_end_, 0.0), std::max<Bytes>(scratch, 0),
                  residency_.anchored(), replay_seconds);
  const Seconds wall = advance(last_op_wall_, now());
  const Seconds io = advance(last_op_io_, tier_->io_seconds());
  // After a stall or a replay, there is no telling which part the I/O ran beside.
  if (wall > 0 && time - last_op_end_ > 0.9 * wall) recorder.note_io(io / wall);
  last_op_end_ = time;
  schedule_.end_op(results);
  end_journal_operator();
  mover_.follow_plan();
}

void Session::end_journal_operator() {
  const Bytes allocated = residency_.resident() + budget_->overhead();
  journal_.end_operator(allocated, std::max(budget_->reserved(), allocated));
}

void Session::trace_origin(const Operation& operation, const Origin& origin) {
  if (operation.traced_in == step_serial_) journal_.set_origin(operation.traced_as, origin);
}

void Session::trace_droppable(const Storage& storage) {
  const bool droppable = storage.activation && storage.watched() && storage.wish < Wish::kSwap;
  schedule_.recorder().note_droppable(storage.facts, droppable);
}

void Session::trace_wish(const Storage& storage, Wish wish) {
  if (!watching_ || !storage.traced()) return;
  schedule_.recorder().note_wish(storage.facts, wish);
  trace_droppable(storage);
}

void Session::trace_free(const Storage& storage) {
  if (storage.traced()) schedule_.recorder().note_free(storage.facts);
  schedule_.forget(storage.id());
}

void Session::finish_trace(StepRecord* record) {
  Journal::Step journal = journal_.close();
  for (Storage& storage : residency_.all()) {
    if (!storage.traced()) continue;
    storage.facts.lineage = schedule_.recorder().note_survivor(storage.facts);
  }
  for (OpIndex op = 0; op < std::ssize(timings_); ++op) {
    schedule_.recorder().retime(op, timings_[op] ? timings_[op]->settled_seconds() : 0);
  }
  timings_.clear();
  budget_->end_step(schedule_.on_track() && schedule_.course() != nullptr);
  prediction_.reset();
  if (const Course* course = schedule_.course()) {
    prediction_ = course->prediction;
    prediction_->peak += budget_->overhead();
  }
  // The first step's times are those of cold code.
  const Seconds stolen =
      tier_->end_step(schedule_.recorder().trace(), schedule_.repertoire().empty());
  const Limits limits{.memory = budget_->take_lowest_limit(),
                      .disk = tier_->space(),
                      .host = tier_->host(),
                      .recompute = recompute_,
                      .machine = tier_->machine()};
  if (leeway_.matters()) {
    leeway_.end_step(limits.memory - TraceIndex(schedule_.recorder().trace()).peak(),
                     limits.memory);
  }
  if (record != nullptr) {
    const Bytes rest = only_its_own_ ? 0 : std::max(budget_->total() - limits.memory, Bytes{0});
    *record = {.trace = schedule_.recorder().trace(),
               .stolen = stolen,
               .limits = limits,
               .journal = std::move(journal),
               .overhead = budget_->overhead(),
               .released_code = budget_->released_code(),
               .headroom = only_its_own_ ? 0 : budget_->headroom(),
               .smallest_budget = budget_->with_margin(largest_need_ + rest),
               .partial = step_was_cut_,
               .prediction = prediction_};
  }
  schedule_.end_step(limits, stolen);
  mover_.end_step();
  step_serial_ = ++last_step_serial;
  step_started_ = op_open_ = false;
  opaque_region_ = 0;
}

Bytes Session::end_step(bool worth_recording) {
  step_.steps = 1;
  collect();
  std::shared_ptr<StepRecord> record;
  if (step_has_operators() && (worth_recording || !record_)) {
    record_ = record = std::make_shared<StepRecord>();
  }
  finish_trace(record.get());
  step_was_cut_ = false;
  count_plans();
  paused_ += step_.stall_seconds + step_.replay_seconds;
  earlier_.append(step_);
  last_step_ = std::exchange(step_, {});
  if (record) {
    record->number = earlier_.steps;
    record->counters = last_step_;
  }
  return last_step_.peak_bytes;
}

void Session::collect() {
  if (watching_) {
    residency_.reap();
    budget_->measure();
    step_.peak_bytes =
        std::max(step_.peak_bytes, only_its_own_ ? residency_.take_peak() : budget_->take_peak());
    step_.unmanaged_bytes = unmanaged();
  } else if (step_.unmanaged_bytes.empty()) {
    step_.unmanaged_bytes = earlier_.unmanaged_bytes;
  }
  const Tier::Accounts accounts = tier_->accounts();
  step_.written_bytes = accounts.written - earlier_.written_bytes;
  step_.host_written_bytes = accounts.host_written - earlier_.host_written_bytes;
  step_.copies = accounts.copies - earlier_.copies;
  count_plans();
}

void Session::count_plans() {
  step_.plans_built = schedule_.repertoire().plans_built() - earlier_.plans_built;
}

Stats Session::stats() {
  collect();
  const Tier::Accounts accounts = tier_->accounts();
  Stats stats{.total = earlier_,
              .last_step = last_step_,
              .resident_bytes = residency_.resident(),
              .spilled_bytes = accounts.spilled,
              .host_bytes = accounts.host,
              .pageable_bytes = accounts.pageable,
              .prediction = prediction_};
  stats.total.append(step_);
  return stats;
}

BytesByReason Session::unmanaged() const {
  BytesByReason reasons = framework_.left_alone();
  budget_->recount(reasons, framework_);
  Bytes rest = budget_->overhead();
  for (const auto& [reason, size] : reasons) rest -= size;
  reasons[budget_->words().overhead] = std::max<Bytes>(rest, 0);
  if (residency_.anchored() == 0) return reasons;
  for (const Storage& storage : residency_.all()) {
    if (storage.anchor == Anchor::kKept) reasons["kept"] += storage.size();
    if (storage.anchor == Anchor::kCollective) reasons["collective"] += storage.size();
    if (storage.anchor == Anchor::kOutside && storage.takes_memory())
      reasons["made outside the session"] += storage.size();
    if (storage.anchor == Anchor::kUnclaimed && storage.pins == 0) {
      reasons["raw buffer"] += storage.size();
    }
  }
  return reasons;
}

bool Session::may_drop() const {
  const Course* course = schedule_.course();
  return course == nullptr || !course->plan.drops.empty() || !schedule_.on_track() ||
         schedule_.awaits_plan() || tier_->space() < 4 * course->roomy_peak;
}

}  // namespace ebbtide
