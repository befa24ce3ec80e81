// A storage's way through the runtime: use, end, release.
#include "engine/engine.h"

#include <algorithm>

#include "os/heap_reserve.h"

namespace ebbtide {

Runtime::Released Runtime::release(const std::byte* data, Operation* operation) noexcept {
  const Lock lock(mutex_);
  Storage* storage = storages_.find(data);
  if (storage == nullptr) return Released::kNotOurs;
  if (storage->retained) {
    storage->owner.reset();
    return Released::kDone;
  }
  if (operation != nullptr && storage->pins > 0) {
    const auto pin = std::ranges::find(operation->pinned, storage->id(), &Pin::storage);
    if (pin != operation->pinned.end() && pin->allocated) operation->allocated -= storage->size();
    if (pin != operation->pinned.end()) {
      if (pin->written) --storage->writers;
      operation->pinned.erase(pin);
      --storage->pins;
    }
  }
  if (session_) session_->trace_free(*storage);
  if (is_needed(*storage)) {
    storage->owner.reset();
    retain(*storage);
    return Released::kDone;
  }
  const bool was_dropped = storage->state == State::kDropped;
  const bool give_back = remove(*storage);
  if (was_dropped) discard_unneeded();
  return give_back ? Released::kNowFreeIt : Released::kDone;
}

bool Runtime::remove(Storage& storage) {
  if (storage.version) invalidate_version(*storage.version);
  hints_.forget(storage);
  storages_.interrupt(storage);
  const bool give_back = let_go(storage);
  storages_.remove(storage);
  has_work_ = session_ || storages_.count() > 0;
  return give_back;
}

void Runtime::use(Operation& operation, std::span<const Operand> operands) {
  Lock lock(mutex_);
  await_own_settings(lock, operation);
  std::vector<Storage*> arguments;
  arguments.reserve(operands.size());
  std::vector<std::shared_ptr<Version>> dropped;
  for (const Operand& operand : operands) {
    const bool whole = !operation.info.sparing && operand.touched.size == operand.bytes.size;
    Storage* storage = arguments.emplace_back(resolve(operand, whole));
    if (storage == nullptr) continue;
    pin(operation, *storage);
    if (operation.info.collective && storage->unmovable == UnmovableReason::kNone) {
      storages_.set_unmovable(*storage, UnmovableReason::kCollective);
    }
    if (storage->state == State::kDropped) dropped.push_back(storage->version);
  }
  const bool outermost = !operation.begun;
  if (outermost) begin(operation, arguments, operands);
  if (lost_ && !operation.context.worker_thread) std::rethrow_exception(std::exchange(lost_, {}));
  if (outermost && !heap_reserve::refill()) refuse_for_the_heap(operation);
  const auto look_ahead = [&] {
    if (session_ && operation.bound && !operation.refused && !operation.replay &&
        !operation.in_kernel) {
      session_->evictor().look_ahead();
    }
  };
  if (!dropped.empty()) {
    look_ahead();  // so that loads run during the replays
    rebuild(lock, operation, dropped);
  }
  for (const Operand& operand : operands) {
    // A kernel from outside the framework may write whatever its own operators have pinned.
    const bool writes = operand.writes || !operation.info.builtin;
    if (writes && !operation.replay) before_write(lock, operation, operand);
  }
  for (std::size_t i = 0; session_ && operation.bound && i < operands.size(); ++i) {
    if (arguments[i] == nullptr) admit_foreign(operation, operands[i]);
  }
  reserve_and_load(lock, operation, 0);
  if (dropped.empty()) look_ahead();
  if (outermost && !hints_.empty()) hints_.before(operation);
  wait_for_transfers(lock, operation);
  await_loads(operation);
  for (const Operand& operand : operands) {
    if (Storage* storage = storages_.find(operand.bytes.data)) {
      prepare(*storage, operation, operand.writes);
    }
  }
  if (outermost && session_) operation.started = session_->work_clock();
}

void Runtime::prepare(Storage& storage, const Operation& /*operation*/, bool writes) {
  writes ? storage.block->prepare_write() : storage.block->prepare_read();
}

void Runtime::begin(Operation& operation, std::span<Storage* const> arguments,
                    std::span<const Operand> operands) {
  operation.begun = true;
  operation.bound = bind(operation.context);
  ++running_;
  if (operation.bound) ++running_bound_;
  if (!session_) return;
  if (operation.info.kind != kUntraced) session_->trace_begin(operation, arguments, operands);
  operation.started = session_->work_clock();
}

bool Runtime::bind(const Context& context) {
  if (!session_) return false;
  const bool bound =
      inside_ || context.backward_of_block || (context.worker_thread && running_bound_ > 0);
  if (bound) {
    session_->start_watching();
  } else if (running_bound_ == 0) {
    session_->stop_watching();
  }
  return bound;
}

void Runtime::pin(Operation& operation, Storage& storage) {
  const bool again = storage.pins > 0 && std::ranges::find(operation.pinned, storage.id(),
                                                           &Pin::storage) != operation.pinned.end();
  if (again) return;
  operation.pinned.push_back(
      {.storage = storage.id(), .met_writer = storage.writers > 0, .known_writes = storage.writes});
  if (storage.unmovable == UnmovableReason::kNone) operation.argument_bytes += storage.size();
  storage.pin();
}

void Runtime::end(Operation& operation, std::span<const Operand> results, Recording* recording) {
  Lock lock(mutex_);
  --running_;
  if (operation.bound) --running_bound_;
  last_active_ = now();
  operation_ended_.notify_all();
  std::optional<BudgetError> refused;
  if (operation.refused && session_) refused = refusal_of(operation, true);
  before_end(operation);

  for (const Operand& result : results) resolve(result);
  std::optional<Seconds> replay_seconds;
  if (recording != nullptr && recomputes() && operation.bound && !operation.refused) {
    const Seconds seconds = operation.timing
                                ? operation.timing->seconds()
                                : std::max(session_->work_clock() - operation.started, 0.0);
    if (record(operation, *recording, seconds)) replay_seconds = seconds;
  }
  operation.overwritten.clear();
  storages_.tick();
  storages_.note_peak();
  std::vector<Storage*> created;
  for (const Pin& pin : operation.pinned) {
    Storage* storage = storages_.find(pin.storage);
    if (storage == nullptr) continue;
    if (pin.written) --storage->writers;
    after_use(lock, operation, *storage);
    storage->unpin();
    storage->last_use = storages_.clock();
    if (pin.allocated && storage->unmovable == UnmovableReason::kNone) created.push_back(storage);
  }
  if (session_) session_->trace_end(operation, created, replay_seconds);
  if (!hints_.empty()) {
    hints_.after(operation);
    if (!operation.replay && !operation.context.node) dismiss_released();
  }
  after_operation();
  if (refused) throw BudgetError(*refused);
}

void Runtime::set_origin(const Operation& operation, const Origin& origin) {
  const Lock lock(mutex_);
  if (session_) session_->trace_origin(operation, origin);
}

void Runtime::claim(std::span<const Operand> operands) {
  const Lock lock(mutex_);
  for (const Operand& operand : operands) resolve(operand);
}

Storage* Runtime::resolve(const Operand& operand, bool whole) {
  Storage* storage = storages_.find(operand.bytes.data);
  if (storage == nullptr && session_) storage = adopt(operand, whole);
  if (storage == nullptr || (storage->owner && storage->owner->identity() == operand.handle)) {
    return storage;
  }
  if (storage->unmovable == UnmovableReason::kUnclaimed)
    storages_.set_unmovable(*storage, storage->usual_unmovable());
  std::unique_ptr<Owner> owner = framework_.own(operand.handle);
  if ((!owner || !owner->watchable()) && !storage->address_taken) storages_.expose(*storage);
  if (owner) {
    storage->owner = std::move(owner);
    storage->owner->set_watched(storage->pins == 0);
  }
  return storage;
}

Storage& Runtime::add(std::unique_ptr<Block> block, os::Span bytes, State state) {
  has_work_ = true;
  Storage& storage =
      storages_.add(std::move(block), bytes, state, session_ ? session_->clock() : 0);
  storage.counted = !session_ || !session_->counts_only_its_own() || session_->watching();
  return storage;
}

}  // namespace ebbtide
