#include "engine/engine_session.h"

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
constexpr std::size_t kStoragesPerOperator = 64;
constexpr Bytes kLeastLoss = 512 * kMiB;

// Most plans are made in less, and a step that starts with its plan need not catch up.
constexpr Seconds kPatienceAtStart = 0.002;

// An operator on another thread may end in a later step, or under another session.
std::atomic<std::uint64_t> last_step_serial{0};

Seconds advance(Seconds& mark, Seconds to) { return to - std::exchange(mark, to); }

}  // namespace

EngineSession::EngineSession(const SessionOptions& options, const Parts& parts, Budget& budget,
                             Tier& tier)
    : storages_(parts.storages),
      framework_(parts.framework),
      recompute_(options.recompute),
      only_its_own_(options.only_its_own),
      placeholder_(options.placeholder),
      plans_itself_(options.planning != Planning::kByProgram),
      min_size_(options.min_size),
      now_(parts.clock),
      tier_(tier),
      budget_(budget),
      timeline_(tier, options.observer),
      tracker_(options.planning),
      evictor_(parts.backend, storages_, tracker_, budget, tier, timeline_, parts.clock) {}

void EngineSession::connect() {
  storages_.connect(tier_, step_, timeline_, now_);
  // Their stamps were made on another clock.
  for (Storage& storage : storages_.all()) storage.facts.born = 0;
  tracker_.recorder().finish();
  timeline_.close();
  step_serial_ = ++last_step_serial;
  step_started_ = op_open_ = false;
  timings_.clear();
  loops_.reset();
}

void EngineSession::start_watching() {
  if (std::exchange(watching_, true)) return;
  budget_.restart();
  budget_.measure();
  storages_.take_peak();
}

void EngineSession::stop_watching() {
  if (watching_) collect();
  watching_ = false;
}

Seconds EngineSession::seconds_of(const Operation& operation) const {
  return operation.timing ? operation.timing->seconds()
                          : std::max(work_clock() - operation.started, 0.0);
}

std::uint64_t EngineSession::count_sliced(Bytes size) {
  step_.sliced_bytes += size;
  return step_serial_;
}

void EngineSession::note_made_whole(Storage& deferred) {
  if (deferred.deferred_in == step_serial_) step_.sliced_bytes -= deferred.size();
  deferred.facts.born = clock();
}

// A first step has no trace to go by. A large result of a new kind that comes once a device is full
// is taken for a loss, whose tensors would push the weights out.
void EngineSession::guess_deferral(Hash key, Bytes result) {
  if (plans_itself_ && tracker_.plan_cache().last_trained() == nullptr &&
      first_keys_.insert(key).second && has_evicted() && result >= kLeastLoss &&
      is_worth_deferring(result, room()) && tier_.machine().steady()) {
    deferrals_.try_emplace(key, result / 2);
  }
}

Bytes EngineSession::defers(Hash key) const {
  const auto entry = deferrals_.find(key);
  return entry != deferrals_.end() ? entry->second : kUnlimited;
}

void EngineSession::start_step() {
  step_started_ = true;
  std::vector<StorageFacts> live;
  std::vector<StorageId> away;
  for (const Storage& storage : storages_.all()) {
    if (storage.traced()) live.push_back(storage.facts);
    if (!storage.takes_memory()) away.push_back(storage.id());
  }
  timeline_.open(std::move(away), kEntriesPerOperator * longest_trace(budget_.total()));
  tracker_.start_step(std::move(live));
  evictor_.reconsider_loads();
  evictor_.follow_plan(kPatienceAtStart);
  last_op_end_ = work_clock();
}

// A loop's last pass ends where training begins again, so that the training step finds its plan.
void EngineSession::cut_loops(const Operation& operation, std::span<Storage* const> arguments,
                              std::span<const Operand> operands) {
  const Context& context = operation.context;
  // Autocast turns gradients on for its casts of weights.
  const bool in_graph = context.records_gradients && operation.info.name != "aten::_to_copy" &&
                        std::ranges::any_of(operands, &Operand::requires_grad);
  if (context.node || in_graph) {
    if (std::exchange(in_loop_, false)) end_step(Ending::kInferred);
    loops_.reset();
    in_training_ = true;
    if (!step_started_) start_step();
    if (tracker_.note_training()) evictor_.reconsider_loads();
    return;
  }
  if (context.hides_graph || context.opaque_region != 0) return;
  if (!loops_) loops_.emplace();
  const LoopFinder::Call call{clock() + 1, operation.info.kind, in_training_};
  bool repeats = false;
  for (std::size_t i = 0; i < std::min(arguments.size(), operands.size()); ++i) {
    if (arguments[i] != nullptr)
      repeats |= loops_->add(call, arguments[i]->facts, operands[i].writes);
  }
  // Ending a step visits every storage.
  if (!repeats || tracker_.recorder().trace().size() <=
                      static_cast<OpIndex>(storages_.count() / kStoragesPerOperator))
    return;
  end_step(Ending::kInferred);
  in_loop_ = true;
}

void EngineSession::trace_begin(Operation& operation, std::span<Storage* const> arguments,
                                std::span<const Operand> operands) {
  Recorder& recorder = tracker_.recorder();
  // A device's thread and the training thread can be in one backward pass at once.
  const bool trainer = operation.bound && !operation.context.worker_thread && !op_open_ &&
                       (any_thread_trains_ || operation.context.for_trainer ||
                        std::this_thread::get_id() == trainer_);
  const Bytes longest = longest_trace(budget_.total());
  if (recorder.trace().size() >= longest || std::ssize(recorder.trace().slots) >= 2 * longest) {
    step_was_cut_ = true;
    finish_trace();
  }
  if (trainer) cut_loops(operation, arguments, operands);
  if (trainer && !step_started_) start_step();

  const Hash region = operation.context.opaque_region;
  if (trainer && std::exchange(opaque_region_, region) != region && region != 0) {
    tracker_.begin_op(operation.context.opaque_name, kOpaqueKind, {});
    tracker_.end_op({});
    timeline_.begin_operator();
    end_timeline_operator();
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
    if (storage != nullptr && storage->traced()) ids.push_back(storage->id());
  }
  const bool roles_changed = tracker_.begin_op(operation.info.name, operation.info.kind, ids);
  for (std::size_t i = 0; i < arguments.size(); ++i) {
    if (arguments[i] == nullptr || !arguments[i]->traced()) continue;
    recorder.add_use(arguments[i]->facts, operands[i].writes, operands[i].overwrites);
  }
  const auto [kind, key] = std::exchange(row_wise_, {});
  recorder.note_rows(kind == operation.info.kind ? key : 0, operation.info.in_blocks);
  if (roles_changed) evictor_.reconsider_loads();
  operation.traced_in = step_serial_;
  operation.traced_as = timeline_.begin_operator();
  op_open_ = true;
}

void EngineSession::trace_end(const Operation& operation, std::span<Storage* const> created) {
  // A smaller budget would run a row-wise one in blocks.
  const bool traced = operation.traced_in == step_serial_;
  if (operation.bound && !(traced && tracker_.recorder().trace().ops.back().row_key != 0)) {
    const Bytes fixed = storages_.unmovable_bytes() - storages_.outside();
    largest_need_ = std::max(largest_need_, operation.need() + fixed);
  }
  if (!traced) return;
  op_open_ = false;
  Recorder& recorder = tracker_.recorder();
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
                  storages_.unmovable_bytes(), operation.replay_seconds);
  const Seconds wall = advance(last_op_wall_, now_());
  const Seconds io = advance(last_op_io_, tier_.io_seconds());
  // After a stall or a replay, there is no telling which part the I/O ran beside.
  if (wall > 0 && time - last_op_end_ > 0.9 * wall) recorder.note_io(io / wall);
  last_op_end_ = time;
  tracker_.end_op(results);
  end_timeline_operator();
  evictor_.follow_plan();
}

void EngineSession::end_timeline_operator() {
  const Bytes allocated = storages_.resident() + budget_.overhead();
  timeline_.end_operator(allocated, std::max(budget_.reserved(), allocated));
}

bool EngineSession::trace_known_origin(const Operation& operation, std::int64_t node) {
  if (operation.traced_in != step_serial_) return true;
  const OpIndex op = operation.traced_as;
  std::optional<Origin> origin = origins_.find(op, tracker_.recorder().trace().ops[op].prefix);
  if (!origin) return false;
  origin->node = node;
  timeline_.set_origin(op, *origin);
  return true;
}

void EngineSession::trace_origin(const Operation& operation, const Origin& origin, bool lasting) {
  if (operation.traced_in != step_serial_) return;
  const OpIndex op = operation.traced_as;
  const Hash prefix = tracker_.recorder().trace().ops[op].prefix;
  timeline_.set_origin(op, lasting ? origins_.add(op, prefix, origin) : origin);
}

void EngineSession::trace_droppable(const Storage& storage) {
  const bool droppable =
      storage.activation && storage.watched() && storage.policy < SavePolicy::kSwap;
  tracker_.recorder().note_droppable(storage.facts, droppable);
}

void EngineSession::trace_policy(const Storage& storage, SavePolicy policy) {
  if (!watching_ || !storage.traced()) return;
  tracker_.recorder().note_policy(storage.facts, policy);
  trace_droppable(storage);
}

void EngineSession::trace_free(const Storage& storage) {
  if (storage.traced()) {
    tracker_.recorder().note_free(storage.facts);
    if (step_started_) timeline_.describe(storage);
  }
  if (loops_) loops_->forget(storage.id());
  tracker_.forget(storage.id());
}

void EngineSession::finish_trace(StepRecord* record, bool inferred) {
  for (Storage& storage : storages_.all()) {
    if (!storage.traced()) continue;
    storage.facts.lineage = tracker_.recorder().note_survivor(storage.facts);
    if (record != nullptr) timeline_.describe(storage);
  }
  StepTimeline::Step timeline = timeline_.close();
  for (OpIndex op = 0; op < std::ssize(timings_); ++op) {
    tracker_.recorder().retime(op, timings_[op] ? timings_[op]->settled_seconds() : 0);
  }
  timings_.clear();
  // A plan that does not fit leaves the tier cramped, whatever the headroom.
  const CompiledPlan* compiled = tracker_.compiled();
  budget_.end_step(tracker_.on_track() && compiled != nullptr &&
                   compiled->prediction.peak <= compiled->limits.memory);
  prediction_.reset();
  if (compiled != nullptr) {
    prediction_ = compiled->prediction;
    prediction_->peak += budget_.overhead();
  }
  // The first step's times are those of cold code.
  const Seconds interference_seconds =
      tier_.end_step(tracker_.recorder().trace(), tracker_.plan_cache().empty());
  const Limits limits{.memory = budget_.take_lowest_limit(),
                      .disk = tier_.capacity().space,
                      .host = tier_.capacity().host,
                      .recompute = recompute_,
                      .machine = tier_.machine(),
                      .pinned = tier_.capacity().pinned};
  if (plans_itself_) add_deferrals(tracker_.recorder().trace(), limits, deferrals_);
  if (spare_budget_.matters() && !inferred) {
    spare_budget_.end_step(limits.memory - TraceIndex(tracker_.recorder().trace()).peak(),
                           limits.memory);
  }
  if (record != nullptr) {
    const Bytes rest = only_its_own_ ? 0 : std::max(budget_.total() - limits.memory, Bytes{0});
    *record = {.trace = tracker_.recorder().trace(),
               .interference_seconds = interference_seconds,
               .limits = limits,
               .timeline = std::move(timeline),
               .overhead = budget_.overhead(),
               .released_code = budget_.model().released_code,
               .headroom = only_its_own_ ? 0 : budget_.headroom(),
               .smallest_budget = budget_.model().with_margin(largest_need_ + rest),
               .partial = step_was_cut_,
               .prediction = prediction_};
  }
  const auto is_resident = [this](StorageId id) {
    const Storage* storage = storages_.find(id);
    return storage != nullptr && storage->takes_memory() && !storage->away();
  };
  tracker_.end_step(limits, interference_seconds,
                    inferred ? LoopResidents::IsResident(is_resident) : nullptr);
  evictor_.end_step();
  step_serial_ = ++last_step_serial;
  step_started_ = op_open_ = false;
  opaque_region_ = 0;
}

void EngineSession::forget_loops() {
  loops_.reset();
  in_loop_ = in_training_ = false;
}

void EngineSession::end_step(Ending ending) {
  const bool real = ending == Ending::kStep;
  if (real) forget_loops();
  step_.steps = real ? 1 : 0;
  step_.inferred_steps = ending == Ending::kInferred ? 1 : 0;
  const bool is_last = real || (ending == Ending::kInferred && earlier_.steps == 0);
  collect();
  std::shared_ptr<StepRecord> record;
  if (step_has_operators() && (is_last || !record_))
    record_ = record = std::make_shared<StepRecord>();
  const std::optional<Prediction> earlier_prediction = prediction_;
  finish_trace(record.get(), /*inferred=*/!real && !tracker_.trains());
  step_was_cut_ = false;
  count_plans();
  paused_ += step_.stall_seconds + step_.replay_seconds;
  earlier_.append(step_);
  const Counters ended = std::exchange(step_, {});
  is_last ? void(last_step_ = ended) : void(prediction_ = earlier_prediction);
  if (record) {
    record->number = earlier_.steps > 0 ? earlier_.steps : earlier_.inferred_steps;
    record->counters = ended;
  }
}

void EngineSession::collect() {
  if (watching_) {
    storages_.reap();
    budget_.measure();
    const Bytes peak = only_its_own_ ? storages_.take_peak() : budget_.take_peak();
    budget_.grow_to(peak);
    step_.peak_bytes = std::max(step_.peak_bytes, peak);
    step_.over_budget_bytes = std::max(
        step_.over_budget_bytes, peak - (only_its_own_ ? budget_.storage_cap() : budget_.total()));
    step_.unmanaged_bytes = unmanaged();
  } else if (step_.unmanaged_bytes.empty()) {
    step_.unmanaged_bytes = earlier_.unmanaged_bytes;
  }
  const Tier::Accounts accounts = tier_.accounts();
  step_.written_bytes = accounts.written - earlier_.written_bytes;
  step_.host_written_bytes = accounts.host_written - earlier_.host_written_bytes;
  step_.copies = accounts.copies - earlier_.copies;
  count_plans();
}

void EngineSession::count_plans() {
  step_.plans_built = tracker_.plan_cache().plans_built() - earlier_.plans_built;
}

Stats EngineSession::stats() {
  collect();
  const Tier::Accounts accounts = tier_.accounts();
  Stats stats{.total = earlier_,
              .last_step = last_step_,
              .resident_bytes = storages_.resident(),
              .spilled_bytes = accounts.spilled,
              .host_bytes = accounts.host,
              .pageable_bytes = accounts.pageable,
              .prediction = prediction_,
              .unproved = prover_.unproved(),
              .budget_bytes = only_its_own_ ? budget_.storage_cap() : budget_.total()};
  stats.total.append(step_);
  const BytesByReason& unmanaged = stats.total.unmanaged_bytes;
  if (const auto rest = unmanaged.find(budget_.words().overhead); rest != unmanaged.end()) {
    stats.overhead_bytes = budget_.break_down(rest->second);
  }
  return stats;
}

std::optional<std::pair<Hash, Limits>> EngineSession::unplanned_step() {
  PlanCache& cache = tracker_.plan_cache();
  const KnownStep* known = cache.last_trained();
  if (known == nullptr || known->plans.only_plan() || !record_ ||
      record_->trace.structure() != known->trace.structure())
    return std::nullopt;
  return std::pair(known->trace.structure(), known->plans.limits());
}

BytesByReason EngineSession::unmanaged() const {
  BytesByReason reasons = framework_.left_alone();
  budget_.recount(reasons, framework_);
  Bytes rest = budget_.overhead();
  for (const auto& [reason, size] : reasons) rest -= size;
  reasons[budget_.words().overhead] = std::max<Bytes>(rest, 0);
  if (storages_.unmovable_bytes() == 0) return reasons;
  for (const Storage& storage : storages_.all()) {
    if (storage.unmovable == UnmovableReason::kKept) reasons["kept"] += storage.size();
    if (storage.unmovable == UnmovableReason::kCollective) reasons["collective"] += storage.size();
    if (storage.unmovable == UnmovableReason::kOutside && storage.takes_memory())
      reasons["made outside the session"] += storage.size();
    if (storage.unmovable == UnmovableReason::kSmall && storage.takes_memory())
      reasons["under min_size"] += storage.size();
    if (storage.unmovable == UnmovableReason::kUnclaimed && storage.pins == 0) {
      reasons["raw buffer"] += storage.size();
    }
  }
  return reasons;
}

bool EngineSession::may_drop() const {
  const CompiledPlan* compiled = tracker_.compiled();
  return compiled == nullptr || !compiled->plan.drops.empty() || !tracker_.on_track() ||
         tracker_.awaits_plan() || tier_.capacity().space < 4 * compiled->roomy_peak;
}

}  // namespace ebbtide
