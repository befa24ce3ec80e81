#include "backends/device/device_backend.h"

#include "base/log.h"
#include "engine/refusal.h"

namespace ebbtide {

DeviceBackend::DeviceBackend(DeviceFramework& framework, Device& device, Clock clock)
    : framework_(framework),
      device_(device),
      now_(clock),
      placeholder_(make_session(SessionOptions::no_session(),
                                HostTier::make_store(device, SessionOptions::no_session()), false)),
      engine_(*this, framework, state_, {placeholder_, &placeholder_->state}, clock) {
  context_.session = placeholder_;
}

DeviceBackend::~DeviceBackend() {
  engine_.with_lock([&] { switch_to(placeholder_, Engine::Phase::kNoSession); });
}

// Sessions.

std::shared_ptr<DeviceSession> DeviceBackend::open(const SessionOptions& options,
                                                   std::shared_ptr<HostStore> store) {
  return engine_.with_lock([&] { return make_session(options, std::move(store), true); });
}

std::shared_ptr<DeviceSession> DeviceBackend::make_session(const SessionOptions& options,
                                                           std::shared_ptr<HostStore> store,
                                                           bool tuned) {
  return std::make_shared<DeviceSession>(
      options, EngineSession::Parts{*this, framework_, storages_, now_}, device_, context_.blocks,
      std::move(store), tuned, context_.running_kernels);
}

void DeviceBackend::switch_to(const std::shared_ptr<DeviceSession>& session, Engine::Phase phase) {
  verifier_.close();
  engine_.switch_to({session, &session->state}, phase);
  context_.session = session;
  streams_.clear();
  launcher_.forget_costs();
  defragmenter_.restart();
  writes_.restart();
  reads_.restart();
  if (!engine_.has_session()) return;
  try {
    if (session->state.recomputes()) verifier_.open();
  } catch (const NoRoom&) {
    // The device is full. The first drop tries again.
  }
  session->budget.measure_fully();
  session->host.before_load([this](Bytes size) { return !defragmenter_.lacks_hole(size); });
  session->host.before_swap_out(
      [this](const Storage& storage) { writes_.before_swap_out(*storages_.find(storage.id())); });
}

void DeviceBackend::select(const std::shared_ptr<DeviceSession>& session) {
  const std::lock_guard held(engine_.lock());
  if (session != context_.session) switch_to(session, Engine::Phase::kOpen);
}

void DeviceBackend::enter(const std::shared_ptr<DeviceSession>& session) {
  const std::lock_guard held(engine_.lock());
  if (session != context_.session) switch_to(session, Engine::Phase::kOpen);
  verifier_.collect();  // those from the last block are still open
  session->state.stop_watching();
  session->budget.reset_overhead();
  fit(*session);
  if (session != context_.session) return;
  framework_.set_cap(session->budget.total());
  engine_.enter();
}

void DeviceBackend::resize(const std::shared_ptr<DeviceSession>& session, const BudgetSize& size) {
  const std::lock_guard held(engine_.lock());
  engine_.resize(session->state, size, [&] {
    defragmenter_.restart();
    fit(*session);
  });
  if (session == context_.session) context_.cap_allocator(session->budget.total());
}

void DeviceBackend::fit(DeviceSession& session) {
  DeviceBudget& budget = session.budget;
  budget.measure_fully();
  Operation nothing(entering());
  if (!engine_.make_room(nothing, 0) && !budget.can_grow())
    throw refusal(session.state, {.what = entering()});
  if (&session != context_.session.get()) return;

  // A cap binds only new reservations, and one block keeps its whole segment reserved.
  const auto fits = [&] { return device_.memory().reserved <= budget.total(); };
  if (!fits()) device_.empty_cache();
  if (!fits()) {
    engine_.evictor().evict_all();
    context_.link().narrow();
    device_.empty_cache();
    budget.grow_to_reserved();
  }
  if (fits()) return;
  budget.measure();
  const DeviceMemory& memory = budget.memory();
  throw refusal(session.state,
                {.what = entering(), .allowance = memory.reserved - memory.allocated});
}

void DeviceBackend::close(DeviceSession& session, Bytes room) {
  const std::lock_guard held(engine_.lock());
  if (&session != context_.session.get() || context_.on_standby()) return;
  verifier_.close();
  // Held back, or a replay below would throw it.
  const std::exception_ptr wrong_replay = engine_.take_failure();
  engine_.set_phase(Engine::Phase::kStandby);
  session.state.stop_watching();
  give_all_back(session, room);
  if (wrong_replay) std::rethrow_exception(wrong_replay);
}

void DeviceBackend::give_all_back(const DeviceSession& session, Bytes room) {
  storages_.finish_all();
  try {
    context_.link().stop_grouping();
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
  engine_.recomputer().rebuild_within(room);
  if (&session != context_.session.get()) return;
  for (auto next = storages_.all().begin(); next != storages_.all().end();) {
    Storage& storage = *next++;
    if (may_give_back(storage)) give_back(storage);
  }
  end_standby_if_idle(0);
}

void DeviceBackend::stand_by(const SessionOptions& options, const StoreSource& store) {
  engine_.with_lock([&] { start_standby(options, store); });
}

void DeviceBackend::start_standby(const SessionOptions& options, const StoreSource& store) {
  if (!engine_.has_session()) {
    switch_to(make_session(options, store(), false), Engine::Phase::kStandby);
  }
  last_needed_ = now_();
  engine_.ops().note_activity();
}

void DeviceBackend::end_standby_if_idle(Seconds patience) {
  if (!context_.on_standby()) return;
  if (storages_.count() > 0 || engine_.ops().any_running()) {
    last_needed_ = now_();
  } else if (now_() - last_needed_ >= patience) {
    switch_to(placeholder_, Engine::Phase::kNoSession);
  }
}

std::optional<bool> DeviceBackend::idle_on_standby() {
  constexpr Seconds kIdleAfter = 0.5;
  const std::lock_guard held(engine_.lock());
  if (!context_.on_standby()) return std::nullopt;
  return context_.running_kernels == 0 && engine_.ops().idle_seconds() > kIdleAfter;
}

void DeviceBackend::rest() {
  const std::lock_guard held(engine_.lock());
  if (!context_.on_standby() || context_.running_kernels > 0) return;
  storages_.finish_if([](const Storage& storage) { return storage.state == State::kLeaving; });
  context_.link().narrow();
  context_.session->host.store()->trim();
}

// How storages come and go.

void DeviceBackend::take_over(void* handle, Bytes length, Origin origin,
                              const std::function<std::unique_ptr<Buffer>()>& surrender,
                              const std::function<void(DeviceBlock&)>& bind) {
  const std::lock_guard held(engine_.lock());
  Operation* maker = origin.maker;
  const bool for_standby = origin.hinted && context_.on_standby();
  if (!takes_over() && !for_standby && !(maker != nullptr && maker->replay)) return;
  if (for_standby) {
    // Other streams may still be using it, from before the engine had it.
    const StreamId current = device_.current_stream();
    for (const StreamId stream : streams_) {
      if (stream != current) device_.record_event(stream)->block(current);
    }
  }
  std::unique_ptr<Buffer> buffer = surrender();
  if (!buffer) return;

  if (maker != nullptr && !maker->begun) engine_.begin(*maker);
  Storage& storage =
      add(std::make_unique<DeviceBlock>(device_, std::move(buffer), length, origin.on_this_stream),
          State::kResident);
  bind(context_.blocks.of(storage));
  maker != nullptr ? pin_result(*maker, storage) : engine_.note_older_than_session(storage);
  engine_.resolve({.bytes = storage.bytes, .handle = handle});
}

Storage& DeviceBackend::add(std::unique_ptr<DeviceBlock> block, State state) {
  DeviceBlock& owned = context_.blocks.add(std::move(block));
  Storage& storage = engine_.add(owned, owned.size(), owned.name(), state);
  storage.addressable = false;
  if (state == State::kResident) defragmenter_.note_block(storage.size());
  return storage;
}

DeviceBlock& DeviceBackend::allocate_below(Bytes length, const SessionOptions& options,
                                           const StoreSource& store) {
  const std::lock_guard held(engine_.lock());
  start_standby(options, store);
  Storage& storage = add(std::make_unique<DeviceBlock>(device_, length), State::kSwapped);
  storages_.set_unmovable(storage, UnmovableReason::kBelow);
  return context_.blocks.of(storage);
}

DeviceBlock* DeviceBackend::allocate_untouched(Bytes length, const Context& context,
                                               LazyStorages::Initializer initializer) {
  const std::lock_guard held(engine_.lock());
  if (!takes_over() || length < Engine::kSmallest || !engine_.bind(context)) return nullptr;
  if (length <= operator_share(engine_.session().room())) return nullptr;
  Storage& storage = add(std::make_unique<DeviceBlock>(device_, length), State::kSwapped);
  storage.facts.born = 0;
  storages_.set_untouched(storage);
  lazy_.initialize_at_first_use(storage, std::move(initializer));
  return &context_.blocks.of(storage);
}

// Models are loaded before the first step ends, and batches are not worth the search.
void DeviceBackend::note_copied_from(const Operand& operand, os::Span bytes) {
  const std::lock_guard held(engine_.lock());
  if (bytes.size != operand.bytes.size || bytes.size <= kMiB ||
      engine_.session().ended_steps() > 0 || !context_.session->host.may_use_source_files()) {
    return;
  }
  if (const Storage* storage = storages_.find(operand.bytes.data)) {
    context_.blocks.of(*storage).source = SourceFile::find(bytes);
  }
}

void DeviceBackend::disown(Operation& operation, std::span<const Operand> operands) {
  const std::lock_guard held(engine_.lock());
  for (const Operand& operand : operands) {
    Storage* storage = storages_.find(operand.bytes.data);
    if (storage == nullptr || storage->state != State::kResident) continue;
    if (storage->unmovable == UnmovableReason::kInPlace) {
      storages_.expose(*storage);  // its address lasts as it is
      continue;
    }
    std::erase_if(operation.pinned, [&](const Pin& pin) { return pin.storage == storage->id(); });
    give_back(*storage);
  }
}

// A recipe's input must stay watched.
bool DeviceBackend::may_give_back(const Storage& storage) const {
  return !storage.in_use() && storage.state == State::kResident && !storage.retained &&
         storage.unmovable != UnmovableReason::kInPlace && storages_.dropped() == 0;
}

void DeviceBackend::give_back(Storage& storage) {
  Owner* owner = storage.owner.get();
  if (owner == nullptr || !owner->attached()) return;
  lazy_.initialize_if_due(storage);
  std::unique_ptr<Buffer> buffer = context_.blocks.of(storage).surrender();
  // If it died during that wait, the thread that frees it still has its name.
  if (!owner->attached()) return;
  owner->set_watched(false);
  framework_.restore(owner->handle(), std::move(buffer));
  engine_.session().trace_free(storage);
  engine_.remove(storage);
}

// A storage in the program's own pinned pool is loaded, which frees its part of that pool. With no
// budget, a storage also goes back to the framework. The members of an aborted group stay swapped,
// since they may not fit.
void DeviceBackend::on_hints_ended(Storage& storage, const EndedHints& how) noexcept {
  if (storage.pins > 0 || storage.held > 0 || (!how.pooled && !context_.on_standby())) return;
  try {
    if (how.pooled || !how.aborted) {
      engine_.evictor().prefetch_for_hint(storage, engine_.session().watching());
    }
    storages_.finish(storage);
    if (context_.on_standby() && may_give_back(storage)) give_back(storage);
  } catch (const std::exception& error) {
    log_debug("the device has failed: ", error.what());
  }
}

bool DeviceBackend::on_free(Storage& storage) {
  loans_.forget(storage);
  lazy_.forget(storage);
  context_.blocks.remove(storage);
  return false;
}

// Operators.

void DeviceBackend::reserve_and_load(Operation& operation, Bytes extra,
                                     std::span<const Operand> /*unmanaged*/) {
  lazy_.use_in_place(operation, operator_share(engine_.session().room()));
  bool fits = !operation.bound || engine_.make_room(operation, extra);
  if (!fits && lazy_.use_in_place(operation, engine_.session().room() / 8)) {
    fits = engine_.make_room(operation, extra);
  }
  while (!fits && loans_.revoke()) fits = engine_.make_room(operation, extra);
  if (!fits) {
    // The headroom is a guess, so the allocator has the last word wherever there may be room.
    engine_.evictor().evict_all();
    DeviceBudget& budget = context_.budget();
    budget.measure();
    const Bytes others = budget.memory().allocated - storages_.resident();
    const Bytes most =
        engine_.session().counts_only_its_own() ? budget.limit() : budget.ceiling() - others;
    if (storages_.resident() + extra + bytes_to_load(storages_, operation) > most &&
        !oom_.may_grow_for(operation)) {
      throw refusal_of(engine_.session(), operation, false);
    }
  }
  lazy_.note_loads(operation);
  oom_.retry_on_oom(operation, [&] { engine_.start_loads(operation); });
}

void DeviceBackend::prepare(Storage& storage, const Operation& operation, bool writes) {
  lazy_.initialize_if_due(storage);
  if (!operation.overwrites_leaf) writes_.before_use(storage);
  DeviceBlock& block = context_.blocks.of(storage);
  writes || operation.may_write_unseen(storage) ? block.prepare_write() : block.prepare_read();

  block.read_on_trust = block.read_on_trust || !operation.info.builtin;
  // The kernel takes this address at once, and may give the storage other memory.
  if (writes && operation.info.builtin && storage.owner) storage.owner->set_watched(false);
}

void DeviceBackend::launch(Operation& operation, const Launch& launch) {
  const std::lock_guard held(engine_.lock());
  end_standby_if_idle();
  if (!engine_.has_session()) return engine_.lock().unlocked([&] { launch.kernel(); });
  if (!operation.in_kernel && !operation.begun) {
    operation.bound = engine_.bind(operation.context);
    follow_hints(operation);
  }
  launcher_.launch(operation, launch);
}

// With no budget, the engine has only the hinted storages, so most operators never begin.
void DeviceBackend::follow_hints(const Operation& operation) {
  engine_.ops().note_activity();
  if (context_.on_standby()) streams_.insert(device_.current_stream());
  if (engine_.hints().empty()) return;
  engine_.hints().before(operation);
  if (!context_.on_standby()) return;
  engine_.hints().after(operation);
  if (!operation.context.node) engine_.settle_ended_hints();
}

// Another thread may have handed a storage to its own stream before this kernel was queued.
void DeviceBackend::finish(const Operation& operation) noexcept try {
  for_each_pinned(storages_, operation, [&](Storage& storage) {
    if (storage.state != State::kResident) return;
    if (operation.replay) return context_.blocks.of(storage).note_use();
    context_.blocks.of(storage).prepare_read();
    if (storage.pins == 1) writes_.after_use(storage);
  });
} catch (const std::exception& error) {
  log_debug("the device has failed: ", error.what());
}

void DeviceBackend::after_unpinning() {
  verifier_.note_mismatch();
  lazy_.send_back_idle();
  end_standby_if_idle();
}

// Recomputing.

Storage& DeviceBackend::copy(Operation* operation, const Version& version) {
  std::unique_ptr<DeviceBlock> copy;
  oom_.retry_on_oom(*operation, [&] {
    engine_.start_loads(*operation);
    engine_.await_loads(*operation);
    copy = context_.blocks.of(*version.holder).clone();
  });
  return add(std::move(copy), State::kResident);
}

void DeviceBackend::drop(Storage& storage) {
  writes_.before_drop(storage);
  verifier_.before_drop(storage);
  context_.blocks.of(storage).drop();
}

void DeviceBackend::rebuild(Operation& asker, Versions targets) {
  engine_.recomputer().rebuild(asker, targets);
}

bool DeviceBackend::refill(Operation& replay, Storage& dropped, Storage& result) {
  if (!verifier_.check_replay(replay, dropped, result)) return false;
  if (const std::exception_ptr error = storages_.finish(result)) std::rethrow_exception(error);
  if (result.state == State::kSwapped) load_now(result);
  context_.blocks.of(dropped).refill(context_.blocks.of(result));
  return true;
}

void DeviceBackend::confirm_replays() {
  const std::lock_guard held(engine_.lock());
  verifier_.await_all();
  if (const std::exception_ptr failure = engine_.take_failure()) std::rethrow_exception(failure);
}

// Chains.

Storage* DeviceBackend::reserve(Bytes size) {
  return &add(std::make_unique<DeviceBlock>(device_, size), State::kDropped);
}

std::byte* DeviceBackend::address_of(const Storage& storage) {
  return context_.blocks.of(storage).data();
}

void DeviceBackend::read(const Storage& storage, Bytes offset, os::Span to) {
  DeviceBlock& block = context_.blocks.of(storage);
  if (storage.state == State::kSwapped) return context_.link().read(block, offset, to);
  block.prepare_read();
  const Device::Copy copy{.to = to.data, .from = block.data() + offset, .size = to.size};
  device_.copy_within({&copy, 1}, device_.current_stream());
}

void DeviceBackend::load_now(Storage& storage) {
  storages_.start_in(storage, Reason::kAhead);
  if (const std::exception_ptr error = storages_.finish(storage)) std::rethrow_exception(error);
}

bool DeviceBackend::compact() {
  defragmenter_.dissolve();
  return true;
}

void DeviceBackend::after_step() {
  writes_.end_step();
  verifier_.collect();
}

// Loans.

bool DeviceBackend::renew_loan(const Operand& operand, Loans::Request request) {
  const std::lock_guard held(engine_.lock());
  Storage* storage = storages_.find(operand.bytes.data);
  return storage == nullptr || loans_.renew(*storage, request);
}

void DeviceBackend::lend(const Operand& operand, Loans::Request request, bool brief) {
  const std::lock_guard held(engine_.lock());
  if (Storage* storage = storages_.find(operand.bytes.data)) loans_.add(*storage, request, brief);
}

bool DeviceBackend::is_only_read_by(const Operation& operation, const Operand& operand) {
  const std::lock_guard held(engine_.lock());
  const Storage* storage = storages_.find(operand.bytes.data);
  return storage != nullptr && !operation.may_write_unseen(*storage);
}

bool DeviceBackend::is_pinned_by(const Operation& operation, const Operand& operand) {
  const std::lock_guard held(engine_.lock());
  const Storage* storage = storages_.find(operand.bytes.data);
  return storage != nullptr && operation.pins(*storage);
}

}  // namespace ebbtide
