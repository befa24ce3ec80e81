#include "engine/engine.h"

#include "base/errors.h"
#include "engine/refusal.h"
#include "os/heap_reserve.h"

namespace ebbtide {

Engine::Engine(Backend& backend, Framework& framework, PersistentState& state,
               std::shared_ptr<EngineSession> placeholder, Clock clock)
    : backend_(backend),
      framework_(framework),
      state_(state),
      ops_(lock_, state.storages, framework.program(), clock),
      recomputer_(*this, state.recipes, state.retained),
      recipe_recorder_(*this, state.recipes),
      session_(placeholder) {
  state.recipes.clear_wanted();
  switch_to(std::move(placeholder), Phase::kNoSession);
}

// Birth. A back end adds a storage when it allocates it or takes it over. It cannot move until it
// has been seen as a tensor, since it may be a kernel's raw buffer.

Storage& Engine::add(Block& block, Bytes size, os::Span bytes, State state) {
  has_work_ = true;
  Storage& storage = storages().add(block, size, bytes, state, session_->clock());
  storage.counted = !session_->counts_only_its_own() || session_->watching();
  storage.small = bytes.size < session_->min_size();
  return storage;
}

void Engine::note_older_than_session(Storage& storage) {
  storage.facts.born = 0;
  storage.counted = !session_->counts_only_its_own();
}

Storage* Engine::resolve(const Operand& operand, bool whole) {
  Storage* storage = storages().find(operand.bytes.data);
  if (storage == nullptr && has_session()) storage = backend_.adopt(operand, whole);
  if (storage == nullptr) return nullptr;
  if (operand.tensor != nullptr && !storage->form.known())
    storage->form = framework_.form_of(operand, false);
  if (storage->owner && storage->owner->handle() == operand.handle) return storage;
  if (storage->unmovable == UnmovableReason::kUnclaimed) {
    storages().set_unmovable(*storage, storage->usual_unmovable());
  }
  std::unique_ptr<Owner> owner = framework_.own(operand.handle);
  if ((!owner || !owner->watchable()) && !storage->address_taken) storages().expose(*storage);
  if (owner) {
    storage->owner = std::move(owner);
    storage->owner->set_watched(storage->pins == 0);
  }
  return storage;
}

void Engine::claim(std::span<const Operand> operands) {
  const std::lock_guard held(lock_);
  for (const Operand& operand : operands) resolve(operand);
}

// Use. An operator pins its storages, and those that were evicted come back: the dropped ones by a
// replay, and the swapped ones by a load, for which others are evicted.

void Engine::use(Operation& operation, std::span<const Operand> operands) {
  const std::lock_guard held(lock_);
  ops_.await_own_settings(operation);
  if (!operation.begun && storages().dropped() > 0) slicer_.build_deferred(operation, operands);

  std::vector<Storage*> arguments;
  arguments.reserve(operands.size());
  std::vector<Operand> unmanaged;
  std::vector<std::shared_ptr<Version>> dropped;
  for (const Operand& operand : operands) {
    const bool whole = !operation.info.sparing && operand.touched.size == operand.bytes.size;
    Storage* storage = arguments.emplace_back(resolve(operand, whole));
    if (storage == nullptr) {
      unmanaged.push_back(operand);
      continue;
    }
    pin_argument(operation, *storage);
    if (!operation.begun && !operation.in_kernel && !operation.info.builtin && !operand.writes)
      operation.pin_of(*storage)->only_read = true;
    if (storage->oversized || storage->state == State::kSwapped) {
      operation.pin_of(*storage)->touched =
          operand.touched.size > 0 ? operand.touched.size : operand.bytes.size;
    }
    if (operation.info.collective && storage->is_ordinary() && storage->counted) {
      storages().set_unmovable(*storage, UnmovableReason::kCollective);
    }
    if (storage->state == State::kDropped) dropped.push_back(storage->version);
  }

  const bool outermost = !operation.begun;
  if (outermost) begin(operation, arguments, operands);
  if (failure_ && !operation.context.worker_thread) std::rethrow_exception(take_failure());
  if (outermost && !heap_reserve::refill()) refuse_without_heap(operation);

  const auto prefetch = [&] {
    if (operation.bound && !operation.refused && !operation.replay && !operation.in_kernel) {
      evictor().look_ahead();
    }
  };
  if (!dropped.empty()) {
    prefetch();  // so that loads run during the replays
    backend_.rebuild(operation, dropped);
  }
  for (const Operand& operand : operands) {
    const Storage* storage = operation.info.builtin ? nullptr : storages().find(operand.bytes.data);
    const bool writes = operand.writes || (storage != nullptr ? operation.may_write_unseen(*storage)
                                                              : !operation.info.builtin);
    if (writes && !operation.replay) recomputer_.before_write(operation, operand);
  }

  backend_.reserve_and_load(operation, 0, unmanaged);
  if (dropped.empty()) prefetch();
  if (outermost && !hints().empty()) hints().before(operation);
  ops_.wait_for_transfers(operation);
  await_loads(operation);
  for (const Operand& operand : operands) {
    if (Storage* storage = storages().find(operand.bytes.data)) {
      backend_.prepare(*storage, operation, operand.writes);
    }
  }
  if (outermost) operation.started = session_->work_clock();
}

void Engine::begin(Operation& operation, std::span<Storage* const> arguments,
                   std::span<const Operand> operands) {
  operation.bound = bind(operation.context);
  ops_.add(operation);
  operation.begun = true;
  if (operation.info.kind != kUntraced) session_->trace_begin(operation, arguments, operands);
  operation.started = session_->work_clock();
}

bool Engine::bind(const Context& context) {
  const bool bound = has_session() && (phase() == Phase::kEntered || context.backward_of_block ||
                                       (context.worker_thread && ops_.any_bound()));
  if (bound) {
    session_->start_watching();
  } else if (!ops_.any_bound()) {
    session_->stop_watching();
  }
  return bound;
}

void Engine::refuse_without_heap(const Operation& operation) {
  if (!operation.bound || operation.replay || operation.context.worker_thread) return;
  session_->budget().release_overhead();
  if (heap_reserve::refill()) return;
  throw SpillError("ebbtide: the system has no memory left for the heap, so " +
                       operation.info.name +
                       " did not run. No tensor was lost. Raise `ulimit -d` or `ulimit -v`, or "
                       "free some memory, and run the step again.",
                   ENOMEM);
}

// Eviction on demand. The Evictor picks the storages, and swaps or drops each.

bool Engine::make_room(Operation& operation, Bytes extra) {
  const Seconds deadline = now() + OpCoordinator::kPatienceForRoom;
  for (bool released = false;;) {
    Bytes needed = extra;
    for_each_pinned(storages(), operation, [&](Storage& storage) {
      if (storage.state == State::kLeaving) storages().interrupt(storage);
      if (storage.must_load() && storage.unmovable != UnmovableReason::kOutside) {
        needed += storage.size();
      }
    });
    session_->budget().measure_if_stale();
    const Evictor::Room room = evictor().try_make_room(needed, OpCoordinator::kInterruptPeriod);
    if (room == Evictor::Room::kMade) return true;
    if (room == Evictor::Room::kComing) {
      ops_.check_for_interrupt(operation);
    } else if (!std::exchange(released, true)) {
      recomputer_.discard_snapshots();
      recomputer_.discard_leaves();
      session_->budget().release_overhead();
      session_->budget().measure();
    } else if (!ops_.wait_for_room(operation, deadline)) {
      return false;
    }
  }
}

// Loading.

void Engine::start_loads(Operation& operation) {
  for_each_pinned(storages(), operation, [&](Storage& storage) {
    if (storage.state == State::kLeaving) storages().interrupt(storage);
    if (storage.can_start_load()) storages().start_in(storage, Reason::kDemand);
  });
}

void Engine::await_loads(Operation& operation) {
  std::exception_ptr failure;
  for_each_pinned(storages(), operation, [&](Storage& storage) {
    try {
      if (const std::exception_ptr error = storages().finish(storage))
        std::rethrow_exception(error);
    } catch (const std::system_error&) {
      // The kernel has no memory to give. A storage with an address is used through its mapping.
      if (!storage.addressable) failure = std::current_exception();
    } catch (const std::exception&) {
      failure = std::current_exception();
    }
  });
  if (failure) std::rethrow_exception(failure);
}

// The operator's end. It is recorded, so that its results can be dropped. Its storages are
// unpinned, and the evictions that the plan and the hints want at this point start.

void Engine::end(Operation& operation, std::span<const Operand> results, Recording* recording) {
  ops_.remove(operation);
  // An error is thrown last, so that the storages are unpinned in any case.
  std::exception_ptr failure;
  const auto deferring_errors = [&](auto function) {
    try {
      function();
    } catch (const std::exception&) {
      if (!failure) failure = std::current_exception();
    }
  };
  deferring_errors([&] {
    if (operation.refused && has_session()) throw refusal_of(*session_, operation, true);
  });
  deferring_errors([&] {
    for (const Operand& result : results) {
      Storage* storage = resolve(result);
      if (storage != nullptr && result.tensor != nullptr &&
          storage->facts.born == session_->clock())
        storage->form = framework_.form_of(result, true);
    }
  });
  backend_.finish(operation);

  if (recording != nullptr && recomputes() && operation.bound && !failure) {
    const Seconds seconds = session_->seconds_of(operation);
    deferring_errors([&] {
      if (recipe_recorder_.record(operation, *recording, seconds))
        operation.replay_seconds = seconds;
    });
  }
  operation.overwritten.clear();

  storages().tick();
  storages().note_peak();
  std::vector<Storage*> created;
  for (const Pin& pin : operation.pinned) {
    Storage* storage = storages().find(pin.storage);
    if (storage == nullptr) continue;
    if (pin.written) --storage->writers;
    unpin(*storage);
    if (pin.allocated && storage->unmovable == UnmovableReason::kNone) created.push_back(storage);
  }

  session_->trace_end(operation, created);
  if (!hints().empty()) {
    hints().after(operation);
    if (!operation.context.node) settle_ended_hints();
  }
  backend_.after_unpinning();
  if (failure) std::rethrow_exception(failure);
}

void Engine::unpin(Storage& storage) {
  storage.unpin();
  storage.last_use = storages().clock();
}

// Death. A storage outlives its tensor for as long as a dropped storage's replay needs it.

Engine::Freed Engine::on_free(const std::byte* data, Operation* operation) noexcept {
  const std::lock_guard held(lock_);
  Storage* storage = storages().find(data);
  if (storage == nullptr) return Freed::kNotOurs;
  if (storage->retained) {
    storage->owner.reset();
    return Freed::kDone;
  }

  if (const Pin* pin =
          operation != nullptr && storage->pins > 0 ? operation->pin_of(*storage) : nullptr) {
    if (pin->allocated) operation->allocated -= storage->size();
    if (pin->written) --storage->writers;
    operation->pinned.erase(operation->pinned.begin() + (pin - operation->pinned.data()));
    --storage->pins;
  }
  // They take memory, which a session that has never been short of it need not spend.
  if (phase() == Phase::kEntered && recomputes() && session_->has_evicted() &&
      state_.checkpoints.try_keep(*storage)) {
    storage->owner.reset();
    return Freed::kDone;
  }
  const std::vector<StorageId> released = state_.checkpoints.release_inputs_of(*storage);
  const Freed freed = free(*storage);
  free_checkpoints(released);
  return freed;
}

Engine::Freed Engine::free(Storage& storage) {
  const bool needed = Recomputer::is_needed(storage);
  if (needed && storage.feeds_rows) {
    storage.activation = false;
    session_->trace_droppable(storage);
  } else {
    session_->trace_free(storage);
  }
  if (needed) {
    storage.owner.reset();
    recomputer_.retain(storage);
    return Freed::kDone;
  }

  const bool was_dropped = storage.state == State::kDropped;
  const bool frameworks_memory = remove(storage);
  if (was_dropped) recomputer_.discard_unneeded();
  return frameworks_memory ? Freed::kNowFreeIt : Freed::kDone;
}

// They are results of operators, so their memory is never the framework's.
void Engine::free_checkpoints(std::span<const StorageId> released) {
  for (const StorageId id : released) {
    if (Storage* storage = storages().find(id)) free(*storage);
  }
}

bool Engine::remove(Storage& storage) {
  if (storage.retained && storage.feeds_rows) session_->trace_free(storage);
  if (storage.version) recomputer_.invalidate_version(*storage.version);
  hints().forget(storage);
  storages().interrupt(storage);
  const bool frameworks_memory = backend_.on_free(storage);
  storages().remove(storage);
  has_work_ = has_session() || storages().count() > 0;
  return frameworks_memory;
}

// Hints.

HintId Engine::add_hint(const Operand& operand, const SwapHint& hint) {
  const std::lock_guard held(lock_);
  Storage* storage = has_session() ? resolve(operand) : nullptr;
  if (storage == nullptr || storage->unmovable != UnmovableReason::kNone) return HintId::kNone;
  ops_.note_activity();
  return hints().add(*storage, hint);
}

void Engine::reach(const Context& context) {
  const std::lock_guard held(lock_);
  if (!context.node) return;
  bind(context);
  hints().reach(*context.node);
  ops_.note_activity();
}

bool Engine::grant(Bytes size) {
  const std::lock_guard held(lock_);
  return phase() == Phase::kEntered && session_->spare_budget().grant(size);
}

void Engine::settle_ended_hints() noexcept {
  for (const EndedHints& ended : hints().take_ended()) {
    Storage* storage = storages().find(ended.storage);
    if (storage != nullptr && !hints().has(*storage)) backend_.on_hints_ended(*storage, ended);
  }
}

// Sessions and steps.

void Engine::switch_to(std::shared_ptr<EngineSession> session, Phase phase) {
  storages().finish_all();
  session_->stop_watching();
  // The last one lives until the table no longer points into it.
  const std::shared_ptr<EngineSession> last = std::exchange(session_, std::move(session));
  for (Storage& storage : storages().all()) {
    storage.counted = !session_->counts_only_its_own();
    storage.small = storage.bytes.size < session_->min_size();
    if (storage.is_ordinary()) storages().set_unmovable(storage, storage.usual_unmovable());
  }
  session_->connect();
  hints().connect(*session_);
  set_phase(phase);
  lock_.notify_all();
}

void Engine::set_phase(Phase phase) {
  phase_ = phase;
  recomputes_ = phase >= Phase::kOpen && session_->recomputes() && state_.stock_kernels;
  const Budget& budget = session_->budget();
  const Bytes total = std::min(budget.total(), budget.storage_cap());
  const Bytes sliced = std::clamp(total / 256, 4 * kSmallest, 32 * kMiB);
  smallest_sliced_ = recomputes_ ? std::max(sliced, session_->min_size()) : kUnlimited;
  has_work_ = has_session() || storages().count() > 0;
}

void Engine::set_stock_kernels(bool stock) {
  state_.stock_kernels = stock;
  set_phase(phase());
}

void Engine::enter() {
  set_phase(Phase::kEntered);
  stepped_in_block_ = false;
  session_->train_on_this_thread();
  session_->start_watching();
}

void Engine::resize(EngineSession& session, const BudgetSize& size,
                    const std::function<void()>& fit) {
  const auto is_entered = [&] { return &session == session_.get() && phase() == Phase::kEntered; };
  Budget& budget = session.budget();
  session.stop_watching();  // the peak so far belongs to the old budget
  const Bytes limit = budget.limit();
  const BudgetSize before = budget.resize(size);
  std::exception_ptr failure;
  try {
    if (is_entered()) fit();
    session.tracker().add_memory(budget.limit() - limit);
  } catch (const std::exception&) {
    failure = std::current_exception();
    budget.resize(before);
  }
  set_phase(phase());
  if (is_entered()) session.start_watching();
  if (failure) std::rethrow_exception(failure);
}

Bytes Engine::bytes_away() {
  Bytes size = 0;
  for (const Storage& storage : storages().all()) {
    if (storage.retained || storage.checkpoint) {
      if (storage.takes_memory()) size -= storage.size();
    } else if (!storage.takes_memory() && storage.unmovable != UnmovableReason::kBelow) {
      size += storage.size();
    }
  }
  return size;
}

void Engine::end_step(EngineSession& session) {
  const std::lock_guard held(lock_);
  if (&session != session_.get()) return;
  stepped_in_block_ = true;
  free_checkpoints(state_.checkpoints.release_all());
  state_.recipes.forget_unused_foreign();
  recomputer_.discard_snapshots();
  for (Storage& storage : storages().all()) storage.unrecorded = 0;
  session.train_on_this_thread();
  backend_.after_step();
  session.end_step();
}

void Engine::leave(EngineSession& session) {
  const std::lock_guard held(lock_);
  if (&session != session_.get() || phase() != Phase::kEntered) return;
  storages().finish_all();
  free_checkpoints(state_.checkpoints.release_all());
  if (session.in_inferred_loop()) {
    if (session.step_has_operators()) session.end_step(EngineSession::Ending::kInferred);
  } else if (!stepped_in_block_) {
    session.end_step();
  } else if (session.step_has_operators()) {
    session.end_step(EngineSession::Ending::kRest);
  }
  session.forget_loops();
  session.stop_watching();
  set_phase(Phase::kOpen);
  ops_.note_activity();
}

Stats Engine::stats(EngineSession& session) {
  const std::lock_guard held(lock_);
  if (&session == session_.get()) storages().reap();
  return session.stats();
}

void Engine::fail_later(std::exception_ptr error) {
  if (!failure_) failure_ = std::move(error);
}

// Tests.

void Engine::push_out(bool drop) {
  const std::lock_guard held(lock_);
  if (has_session()) evictor().push_out(drop);
}

void Engine::check_invariants() {
  const std::lock_guard held(lock_);
  storages().check_invariants();
  recomputer_.check_invariants();
}

}  // namespace ebbtide
