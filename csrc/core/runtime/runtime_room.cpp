// Finding room for an operator, and refusing it when there is none.
#include "runtime/refusal.h"
#include "runtime/runtime.h"

namespace ebbtide {
namespace {

// How long to wait for another thread's operator to give up its storages. It may itself be
// waiting for a lock that the caller holds, such as Python's.
constexpr std::chrono::seconds kPatience{30};
// A thread that starts to wait tells nobody, so the others look again now and then.
constexpr std::chrono::milliseconds kLongestSleep{50};

// An operator that needs more than this many budgets is refused without being measured.
constexpr Bytes kMostMeasured = 4;

}  // namespace

void Runtime::secure(Lock& lock, Operation& operation, Bytes extra) {
  if (operation.bound && (operation.refused || !make_room(lock, extra, operation))) {
    refuse(operation);
  }
  // With no session, as in a forked child, the spill file's mapping serves.
  if (!session_ || operation.refused) return;
  for_each_pinned(operation, [&](Storage& storage) {
    if (storage.state == State::kLeaving) residency_.interrupt(storage);
    if (storage.state == State::kSwapped) residency_.start_in(storage, Reason::kDemand);
  });
}

// Memory that is left alone still counts once it is touched, and an operator would touch a weight
// that is mapped from a file faster than the watchdog can evict. So it is faulted in beforehand.
void Runtime::admit_foreign(const Operand& operand) {
  if (operand.touched.size < kMiB || operand.touched.size > session_->budget().total()) return;
  const os::Span pages = os::whole_pages(operand.touched);
  const Bytes absent = os::absent_bytes(pages);
  if (absent < kMiB || !session_->mover().make_room(absent)) return;
  memory_.arena.set_cap(session_->budget().limit() - absent);
  os::try_fault_in(pages, operand.writes ? os::Access::kReadWrite : os::Access::kRead);
  session_->measure();
}

void Runtime::await_loads(Operation& operation) {
  std::exception_ptr failure;
  for_each_pinned(operation, [&](Storage& storage) {
    if (const std::exception_ptr error = residency_.finish(storage)) failure = error;
  });
  try {
    if (failure) std::rethrow_exception(failure);
  } catch (const std::system_error&) {
    // The kernel has no memory to give, and the mapping needs none.
    if (watchdog_) watchdog_->alert();
  }
}

bool Runtime::make_room(Lock& lock, Bytes extra, Operation& operation) {
  const auto deadline = std::chrono::steady_clock::now() + kPatience;
  for (bool tidied = false; session_;) {
    Bytes needed = extra;
    for_each_pinned(operation, [&](Storage& storage) {
      if (storage.state == State::kLeaving) residency_.interrupt(storage);
      if (storage.state == State::kSwapped) needed += storage.size();
    });
    session_->measure_if_stale();
    if (session_->mover().make_room(needed)) return true;
    if (!std::exchange(tidied, true)) {
      os::trim_heap();
      memory_.views.drop_pages();
      session_->measure();
      continue;
    }
    // A worker thread's parent is waiting for it.
    const bool alone = running_ == (operation.begun ? 1 : 0) || operation.context.worker_thread;
    if (alone || std::chrono::steady_clock::now() >= deadline) return false;
    wait_for_others(lock, operation);
  }
  return true;
}

// It gives up its own storages meanwhile, or two operators that each fit could block each other.
void Runtime::wait_for_others(Lock& lock, Operation& operation) {
  const int own = operation.begun ? 1 : 0;
  const LiftedPins lifted(*this, operation);
  running_ -= own;
  operation_ended_.wait_for(lock, kLongestSleep);
  running_ += own;
}

Runtime::LiftedPins::LiftedPins(Runtime& runtime, const Operation& operation)
    : runtime_(runtime), operation_(operation) {
  runtime_.for_each_pinned(operation_, [](Storage& storage) {
    ++storage.awaited;
    storage.unpin();
  });
}

Runtime::LiftedPins::~LiftedPins() {
  runtime_.for_each_pinned(operation_, [](Storage& storage) {
    storage.pin();
    --storage.awaited;
  });
}

// An operator's scratch shows only as it runs. So that the error can name a budget that is
// enough, a harmless operator runs to its end on mappings of the spill file, and fails there.
void Runtime::refuse(Operation& operation) {
  if (!session_) return;
  if (!operation.info.pure || operation.replay || operation.context.worker_thread ||
      operation.need() / kMostMeasured > session_->budget().total() ||
      session_->disk().cap() - residency_.swapped() <
          residency_.resident() + 2 * operation.need()) {
    throw refusal_of(operation, false);
  }
  if (std::exchange(operation.refused, true)) return;
  // Its arguments go too, which leaves the most room for pages between two sheddings.
  const LiftedPins lifted(*this, operation);
  session_->mover().evict_all();
  memory_.arena.release_idle();
  watchdog_->alert();
}

BudgetError Runtime::refusal_of(const Operation& operation, bool ran_to_its_end) {
  std::vector<Bytes> holders;
  for (const Pin& pin : operation.pinned) {
    const Storage* storage = residency_.find(pin.storage);
    if (storage != nullptr && (pin.allocated || storage->anchor == Anchor::kNone)) {
      holders.push_back(storage->size());
    }
  }
  memory_.views.drop_pages();
  session_->measure();
  // What it has yet to allocate is unknown, and seldom more than its arguments.
  const bool unknown = !ran_to_its_end && operation.info.allocates;
  return refusal(*session_, {.what = operation.info,
                             .replay = operation.replay,
                             .need = operation.need(),
                             .allowance = unknown ? operation.argument_bytes : 0,
                             .holders = std::move(holders),
                             .stranded = session_->mover().stranded()});
}

}  // namespace ebbtide
