// Finding room for an operator, and refusing it when there is none.
#include <cerrno>

#include "engine/engine.h"
#include "engine/refusal.h"
#include "os/heap_reserve.h"
#include "os/sleepers.h"

namespace ebbtide {
namespace {

// How long to wait for another thread's operator to give up its storages. It may itself be
// waiting for a lock that the caller holds, such as Python's.
constexpr std::chrono::seconds kPatience{30};
// A thread that starts to wait tells nobody, so the others look again now and then.
constexpr std::chrono::milliseconds kLongestSleep{50};
// How often a thread that waits for the disk looks for Ctrl-C.
constexpr Seconds kInterruptPeriod = 0.2;

}  // namespace

void Runtime::start_loads(Operation& operation) {
  for_each_pinned(operation, [&](Storage& storage) {
    if (storage.state == State::kLeaving) storages_.interrupt(storage);
    if (storage.must_load() && !storage.lent()) storages_.start_in(storage, Reason::kDemand);
  });
}

void Runtime::await_loads(Operation& operation) {
  std::exception_ptr failure;
  for_each_pinned(operation, [&](Storage& storage) {
    if (const std::exception_ptr error = storages_.finish(storage)) failure = error;
  });
  if (failure) std::rethrow_exception(failure);
}

bool Runtime::make_room(Lock& lock, Bytes extra, Operation& operation) {
  const auto deadline = std::chrono::steady_clock::now() + kPatience;
  for (bool tidied = false; session_;) {
    Bytes needed = extra;
    for_each_pinned(operation, [&](Storage& storage) {
      if (storage.state == State::kLeaving) storages_.interrupt(storage);
      if (storage.must_load() && storage.unmovable != UnmovableReason::kOutside)
        needed += storage.size();
    });
    session_->budget().measure_if_stale();
    const Evictor::Room room = session_->evictor().try_make_room(needed, kInterruptPeriod);
    if (room == Evictor::Room::kMade) return true;
    if (room == Evictor::Room::kComing) {
      check_for_interrupt(lock, operation);
      continue;
    }
    if (!std::exchange(tidied, true)) {
      discard_snapshots();
      tidy();
      session_->budget().measure();
      continue;
    }
    // A worker thread's parent is waiting for it.
    const bool alone = running_ <= (operation.begun ? 1 : 0) || operation.context.worker_thread;
    if (alone || std::chrono::steady_clock::now() >= deadline) return false;
    wait_for_others(lock, operation);
  }
  return true;
}

void Runtime::refuse_for_the_heap(const Operation& operation) {
  if (!operation.bound || operation.replay || operation.context.worker_thread) return;
  tidy();
  if (heap_reserve::refill()) return;
  throw SpillError("ebbtide: the system has no memory left for the heap, so " +
                       operation.info.name +
                       " did not run. No tensor was lost. Raise `ulimit -d` or `ulimit -v`, or "
                       "free some memory, and run the step again.",
                   ENOMEM);
}

// It gives up its own storages meanwhile, or two operators that each fit could block each other.
void Runtime::wait_for_others(Lock& lock, Operation& operation) {
  const int own = operation.begun ? 1 : 0;
  const LiftedPins lifted(*this, operation);
  running_ -= own;
  do {
    if (operation_ended_.wait_for(lock, kLongestSleep) == std::cv_status::timeout &&
        !operation.context.worker_thread) {
      lock.unlock();
      framework_.program().yield();
      lock.lock();
    }
  } while (sees_other_settings(operation));
  running_ += own;
}

void Runtime::await_own_settings(Lock& lock, Operation& operation) {
  if (sees_other_settings(operation)) wait_for_others(lock, operation);
}

bool Runtime::sees_other_settings(const Operation& operation) const {
  return settings_changed_ && !operation.replay && !operation.context.worker_thread;
}

void Runtime::wait_for_transfers(Lock& lock, Operation& operation) {
  for (std::size_t i = 0; i < operation.pinned.size();) {
    Storage* storage = storages_.find(operation.pinned[i].storage);
    if (storage == nullptr || !storage->transfer || storage->transfer->done()) {
      ++i;
      continue;
    }
    if (!storage->addressable) return;  // the device waits, and not this thread
    std::ignore = storages_.await(*storage, kInterruptPeriod);
    check_for_interrupt(lock, operation);
  }
}

// Not while it holds something for which another thread may be waiting, with the GIL.
bool Runtime::may_wait_for_program(const Operation& operation) {
  if (operation.context.worker_thread) return false;
  return !(operation.replay || operation.info.locks_generator) ||
         framework_.program().single_threaded();
}

void Runtime::check_for_interrupt(Lock& lock, const Operation& operation) {
  // Closing a session swallows its rebuilds' errors.
  if (!may_wait_for_program(operation) || (operation.replay && !operation.bound)) return;
  if (now() - last_interrupt_check_ < kInterruptPeriod || !os::on_main_thread()) return;
  last_interrupt_check_ = now();
  lock.unlock();
  const bool interrupted = framework_.program().take_interrupt();
  lock.lock();
  if (interrupted) throw Interrupted();
}

std::unique_ptr<Pause> Runtime::pause_program(Lock& lock, Seconds patience) {
  lock.unlock();
  std::unique_ptr<Pause> pause;
  try {
    pause = framework_.program().pause(patience);
  } catch (...) {
    lock.lock();
    throw;
  }
  lock.lock();
  return pause;
}

Runtime::LiftedPins::LiftedPins(Runtime& runtime, const Operation& operation)
    : runtime_(runtime), operation_(operation), lifted_(!operation.in_kernel) {
  if (!lifted_) return;
  runtime_.for_each_pinned(operation_, [](Storage& storage) {
    ++storage.awaited;
    storage.unpin();
  });
}

Runtime::LiftedPins::~LiftedPins() {
  if (!lifted_) return;
  runtime_.for_each_pinned(operation_, [](Storage& storage) {
    storage.pin();
    --storage.awaited;
  });
}

void Runtime::push_out(bool drop) {
  const Lock lock(mutex_);
  if (session_) session_->evictor().push_out(drop);
}

BudgetError Runtime::refusal_of(const Operation& operation, bool ran_to_its_end) {
  std::vector<Bytes> holders;
  for (const Pin& pin : operation.pinned) {
    const Storage* storage = storages_.find(pin.storage);
    if (storage != nullptr && (pin.allocated || storage->unmovable == UnmovableReason::kNone)) {
      holders.push_back(storage->size());
    }
  }
  session_->budget().measure();
  // What it has yet to allocate is unknown, and seldom more than its arguments.
  const bool unknown = !ran_to_its_end && operation.info.allocates;
  const Bytes allowance =
      operation.argument_bytes + (operation.info.reorders ? operation.need() : 0);
  return refusal(*session_, {.what = operation.info,
                             .replay = operation.replay,
                             .need = operation.need(),
                             .allowance = unknown ? allowance : 0,
                             .holders = std::move(holders),
                             .stranded = session_->evictor().stranded(),
                             .context = operation.context,
                             .argument_bytes = operation.argument_bytes});
}

}  // namespace ebbtide
