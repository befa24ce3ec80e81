#include "runtime/session.h"

#include <algorithm>

namespace ebbtide {
namespace {

// A loop that never ends a step has its trace cut here, so that it stays bounded. With its plan
// and the planner's drafts, a trace takes about 1 KiB an operator.
Bytes longest_trace(Bytes budget) {
  return std::clamp<Bytes>(budget / (32 * kKiB), 25'000, 200'000);
}

constexpr Hash kOpaqueKind = 1;

// Most plans are made in less, and a step that starts with its plan need not catch up.
constexpr Seconds kPatienceAtStart = 0.002;

// An operator on another thread may end in a later step, or under another session.
std::atomic<std::uint64_t> last_step_serial{0};

Seconds advance(Seconds& mark, Seconds to) { return to - std::exchange(mark, to); }

}  // namespace

Session::Session(const SessionOptions& options, Residency& residency, Memory& memory,
                 Framework& framework)
    : residency_(residency),
      memory_(memory),
      framework_(framework),
      recompute_(options.recompute),
      disk_(options.disk),
      budget_(options.budget, options.storage_cap, options.threads),
      schedule_(options.plans_itself),
      mover_(residency, schedule_, budget_, disk_) {}

void Session::connect() {
  residency_.connect(&disk_.link(), &step_);
  // Their stamps were made on another clock.
  for (Storage& storage : residency_.all()) storage.facts.born = 0;
  schedule_.recorder().finish();
  step_serial_ = ++last_step_serial;
  step_started_ = false;
}

void Session::measure() {
  budget_.measure(memory_.arena, residency_.idle());
  memory_.arena.set_cap(budget_.limit());
}

void Session::measure_if_stale() {
  if (budget_.stale(residency_.resident())) measure();
}

void Session::start_watching() {
  if (std::exchange(watching_, true)) return;
  budget_.restart();
  measure();
}

void Session::stop_watching() {
  if (watching_) collect();
  watching_ = false;
}

void Session::start_step() {
  step_started_ = true;
  std::vector<StorageFacts> live;
  for (const Storage& storage : residency_.all()) {
    if (storage.traced()) live.push_back(storage.facts);
  }
  schedule_.start_step(std::move(live));
  mover_.reconsider_loads();
  mover_.follow_plan(kPatienceAtStart);
  last_op_end_ = work_clock();
}

void Session::trace_begin(Operation& operation, std::span<Storage* const> arguments,
                          std::span<const Operand> operands) {
  Recorder& recorder = schedule_.recorder();
  const bool trainer =
      operation.bound && !operation.context.worker_thread && std::this_thread::get_id() == trainer_;
  const Bytes longest = longest_trace(budget_.total());
  if (recorder.trace().size() >= longest || std::ssize(recorder.trace().slots) >= 2 * longest) {
    finish_trace();
  }
  if (trainer && !step_started_) start_step();

  const Hash region = operation.context.opaque_region;
  if (trainer && std::exchange(opaque_region_, region) != region && region != 0) {
    schedule_.begin_op("skip_offload", kOpaqueKind, {});
    schedule_.end_op({});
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
}

void Session::trace_end(const Operation& operation, std::span<Storage* const> created,
                        std::optional<Seconds> replay_seconds) {
  if (operation.traced_in != step_serial_) return;
  Recorder& recorder = schedule_.recorder();
  std::vector<StorageFacts> results;
  Bytes scratch = operation.peak_allocated;
  for (const Storage* storage : created) {
    recorder.add_use(storage->facts, true);
    trace_droppable(*storage);
    results.push_back(storage->facts);
    scratch -= storage->size();
  }
  const Seconds time = work_clock();
  recorder.end_op(std::max(time - last_op_end_, 0.0), scratch, residency_.anchored(),
                  replay_seconds);
  const Seconds wall = advance(last_op_wall_, now());
  const Seconds io = advance(last_op_io_, disk_.io_seconds());
  // After a stall or a replay, there is no telling which part the I/O ran beside.
  if (wall > 0 && time - last_op_end_ > 0.9 * wall) recorder.note_io(io / wall);
  last_op_end_ = time;
  schedule_.end_op(results);
  mover_.follow_plan();
}

void Session::trace_droppable(const Storage& storage) {
  schedule_.recorder().note_droppable(storage.facts, storage.activation && storage.watched());
}

void Session::trace_free(const Storage& storage) {
  if (storage.traced()) schedule_.recorder().note_free(storage.facts);
  schedule_.forget(storage.id());
}

void Session::finish_trace() {
  for (Storage& storage : residency_.all()) {
    if (!storage.traced()) continue;
    storage.facts.lineage = schedule_.recorder().note_survivor(storage.facts);
  }
  measure();
  prediction_.reset();
  if (const Course* course = schedule_.course()) {
    prediction_ = course->prediction;
    prediction_->peak += budget_.overhead();
  }
  const Seconds stolen = disk_.stolen() - stolen_before_;
  // The first step's times are those of cold code.
  if (!schedule_.repertoire().empty()) disk_.interference().learn(schedule_.recorder().trace());
  stolen_before_ = disk_.stolen();
  const Limits limits{.memory = budget_.take_lowest_limit(),
                      .disk = disk_.space(),
                      .recompute = recompute_,
                      .machine = disk_.machine()};
  schedule_.end_step(limits, stolen);
  mover_.end_step();
  step_serial_ = ++last_step_serial;
  step_started_ = false;
  opaque_region_ = 0;
}

Bytes Session::end_step() {
  // The program's own code runs between steps, and may hand an address to the kernel.
  residency_.finish_if([](const Storage& storage) { return storage.block->exposed(); });
  step_.steps = 1;
  collect();
  finish_trace();
  count_plans();
  paused_ += step_.stall_seconds + step_.replay_seconds;
  earlier_.append(step_);
  last_step_ = std::exchange(step_, {});
  return last_step_.peak_bytes;
}

void Session::collect() {
  if (watching_) {
    residency_.reap();
    measure();
    step_.peak_bytes = std::max(step_.peak_bytes, budget_.take_peak());
    step_.unmanaged_bytes = unmanaged();
  } else if (step_.unmanaged_bytes.empty()) {
    step_.unmanaged_bytes = earlier_.unmanaged_bytes;
  }
  step_.written_bytes = disk_.link().outbound().bytes - earlier_.written_bytes;
  count_plans();
}

void Session::count_plans() {
  step_.plans_built = schedule_.repertoire().plans_built() - earlier_.plans_built;
}

Stats Session::stats() {
  collect();
  Stats stats{.total = earlier_,
              .last_step = last_step_,
              .resident_bytes = residency_.resident(),
              .spilled_bytes = disk_.file() != nullptr ? disk_.file()->in_use() : 0,
              .prediction = prediction_};
  stats.total.append(step_);
  return stats;
}

BytesByReason Session::unmanaged() const {
  BytesByReason reasons = framework_.left_alone();
  Bytes rest = budget_.overhead();
  for (const auto& [reason, size] : reasons) rest -= size;
  reasons["code, other objects and small tensors"] = std::max<Bytes>(rest, 0);
  if (residency_.anchored() == 0) return reasons;
  for (const Storage& storage : residency_.all()) {
    if (storage.anchor == Anchor::kKept) reasons["kept"] += storage.size();
    if (storage.anchor == Anchor::kCollective) reasons["collective"] += storage.size();
    if (storage.anchor == Anchor::kUnclaimed && storage.pins == 0) {
      reasons["raw buffer"] += storage.size();
    }
  }
  return reasons;
}

bool Session::may_drop() const {
  const Course* course = schedule_.course();
  return course == nullptr || !course->plan.drops.empty() || !schedule_.on_track() ||
         schedule_.awaits_plan() || disk_.space() < 4 * course->roomy_peak;
}

}  // namespace ebbtide
