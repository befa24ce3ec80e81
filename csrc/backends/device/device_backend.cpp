// A storage on a device: taking it over, loading it, and giving it back.
#include "backends/device/device_backend.h"

#include "base/log.h"

namespace ebbtide {

void DeviceRuntime::take_over(void* handle, Bytes length, Origin origin,
                              const std::function<std::unique_ptr<Buffer>()>& surrender,
                              const std::function<void(DeviceBlock&)>& bind) {
  const Lock lock(mutex_);
  Operation* maker = origin.maker;
  if (!(maker != nullptr && maker->replay) && (!session_ || (lingering_ && !origin.ordered)))
    return;
  if (lingering_ && origin.ordered) follow_other_streams();
  std::unique_ptr<Buffer> buffer = surrender();
  if (!buffer) return;
  if (maker != nullptr && !maker->begun) begin(*maker, {}, {});
  Storage& storage = add_block(
      std::make_unique<DeviceBlock>(device_, std::move(buffer), length, origin.on_this_stream),
      State::kResident);
  bind(block(storage));
  if (maker != nullptr) {
    maker->pinned.push_back({.storage = storage.id(), .allocated = true});
    storage.pin();
  } else {
    storage.facts.born = 0;
    storage.counted = !session_->counts_only_its_own();
  }
  resolve({.bytes = storage.bytes, .handle = handle});
}

// They may still be using a storage that the runtime did not have at the time.
void DeviceRuntime::follow_other_streams() {
  const StreamId current = device_.current_stream();
  for (const StreamId stream : streams_) {
    if (stream != current) device_.record_event(stream)->block(current);
  }
}

Storage& DeviceRuntime::add_block(std::unique_ptr<DeviceBlock> block, State state) {
  const os::Span name = block->name();
  Storage& storage = add(std::move(block), name, state);
  storage.addressable = false;
  return storage;
}

DeviceBlock& DeviceRuntime::allocate_below(Bytes length, const SessionOptions& options) {
  const Lock lock(mutex_);
  linger(options);
  Storage& storage = add_block(std::make_unique<DeviceBlock>(device_, length), State::kSwapped);
  storages_.set_unmovable(storage, UnmovableReason::kBelow);
  return block(storage);
}

DeviceBlock* DeviceRuntime::allocate_untouched(Bytes length, const Context& context,
                                               Initializer initialize) {
  const Lock lock(mutex_);
  if (lingering_ || length < kSmallest || !bind(context)) return nullptr;
  // The rest is a margin for the allocator's gaps.
  if (length <= (budget().limit() - storages_.unmovable_bytes()) / 4 * 3) return nullptr;
  Storage& storage = add_block(std::make_unique<DeviceBlock>(device_, length), State::kSwapped);
  storage.facts.born = 0;
  storages_.set_untouched(storage);
  if (initialize) initializers_.emplace(storage.id(), std::move(initialize));
  return &block(storage);
}

void DeviceRuntime::initialize(Storage& storage) {
  if (initializers_.empty() || storage.state != State::kResident) return;
  const auto pending = initializers_.find(storage.id());
  if (pending == initializers_.end()) return;
  storage.block->prepare_write();
  pending->second(block(storage).data());
  initializers_.erase(pending);
}

void DeviceRuntime::disown(Operation& operation, std::span<const Operand> operands) {
  const Lock lock(mutex_);
  for (const Operand& operand : operands) {
    Storage* storage = storages_.find(operand.bytes.data);
    if (storage == nullptr || storage->state != State::kResident) continue;
    std::erase_if(operation.pinned, [&](const Pin& pin) { return pin.storage == storage->id(); });
    give_back(*storage);
  }
}

void DeviceRuntime::give_back(Storage& storage) {
  auto* owner = static_cast<DeviceOwner*>(storage.owner.get());
  if (owner == nullptr || !owner->attached()) return;
  initialize(storage);
  std::unique_ptr<Buffer> buffer = block(storage).surrender();
  // If it died during that wait, the thread that frees it still has its name.
  if (!owner->attached()) return;
  owner->restore(std::move(buffer));
  if (session_) session_->trace_free(storage);
  remove(storage);
}

// A recipe's input must stay watched.
bool DeviceRuntime::may_give_back(const Storage& storage) const {
  return storage.pins == 0 && storage.held == 0 && storage.awaited == 0 &&
         storage.state == State::kResident && !storage.retained && storages_.dropped() == 0;
}

// It returns what it has of the program's pool. With no budget, it becomes an ordinary tensor, but
// an aborted group, which may be any size, is not loaded just for that.
void DeviceRuntime::dismiss(Storage& storage, const ManualSwapper::Released& how) noexcept {
  if (storage.pins > 0 || storage.held > 0 || (!how.pooled && !lingering_)) return;
  try {
    if (how.pooled || !how.aborted) session_->evictor().fetch(storage, session_->watching());
    storages_.finish(storage);
    if (lingering_ && may_give_back(storage)) give_back(storage);
  } catch (const std::exception& error) {
    log_debug("the device has failed: ", error.what());
  }
}

bool DeviceRuntime::let_go(Storage& storage) {
  loans_.forget(storage);
  initializers_.erase(storage.id());
  return false;
}

void DeviceRuntime::reserve_and_load(Lock& lock, Operation& operation, Bytes extra) {
  bool fits = !operation.bound || make_room(lock, extra, operation);
  while (!fits && revoke_loans()) fits = make_room(lock, extra, operation);
  if (!fits) {
    // The headroom is a guess, so the allocator has the last word wherever there may be room.
    session_->evictor().evict_all();
    Bytes needed = storages_.resident() + extra;
    for_each_pinned(operation, [&](const Storage& storage) {
      if (storage.must_load()) needed += storage.size();
    });
    budget().measure();
    const Bytes others = budget().memory().allocated - storages_.resident();
    if (needed >
        (session_->counts_only_its_own() ? budget().limit() : budget().ceiling() - others)) {
      throw refusal_of(operation, false);
    }
  }
  for_each_pinned(operation, [&](const Storage& storage) {
    if (storage.unmovable == UnmovableReason::kBelow) awake_.push_back(storage.id());
  });
  if (session_) retry_on_oom(operation, [&] { start_loads(operation); });
}

// A kernel from outside the framework may write whatever its own operators have pinned.
void DeviceRuntime::prepare(Storage& storage, const Operation& operation, bool writes) {
  initialize(storage);
  Runtime::prepare(storage, operation, writes || !operation.info.builtin);
  // The kernel takes this address at once, and may give the storage other memory.
  if (writes && operation.info.builtin && storage.owner) storage.owner->set_watched(false);
}

// Another thread may have handed it to its own stream before this kernel was queued.
void DeviceRuntime::after_use(Lock& /*lock*/, const Operation& /*operation*/, Storage& storage) {
  try {
    if (storage.state == State::kResident) storage.block->prepare_read();
  } catch (const std::exception& error) {
    log_debug("the device has failed: ", error.what());
  }
}

void DeviceRuntime::after_operation() {
  note_mismatch();
  std::erase_if(awake_, [&](StorageId id) {
    Storage* storage = storages_.find(id);
    if (storage == nullptr || storage->unmovable != UnmovableReason::kBelow) return true;
    if (storage->pins > 0 || storage->held > 0 || storage->awaited > 0) return false;
    try {
      storages_.interrupt(*storage);
      if (storage->state == State::kResident) storages_.start_out(*storage, Reason::kPlan);
    } catch (const std::exception& error) {
      log_debug("a tensor in swapped memory stays on the device for now: ", error.what());
      return false;
    }
    return !storages_.finish(*storage);
  });
  stop_lingering_if_idle();
}

Storage& DeviceRuntime::copy_of(Operation* operation, const Version& version) {
  std::unique_ptr<DeviceBlock> copy;
  retry_on_oom(*operation, [&] {
    start_loads(*operation);
    await_loads(*operation);
    copy = block(*version.holder).clone();
  });
  return add_block(std::move(copy), State::kResident);
}

bool DeviceRuntime::compact() {
  if (session_) defragmenter_.dissolve(session_->evictor(), link());
  return session_ != nullptr;
}

void DeviceRuntime::load_now(Storage& storage) {
  storages_.start_in(storage, Reason::kAhead);
  if (const std::exception_ptr error = storages_.finish(storage)) std::rethrow_exception(error);
}

}  // namespace ebbtide
