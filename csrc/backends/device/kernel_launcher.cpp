// Running a kernel: the room that it needs, its time, and what happens when memory runs out.
#include "backends/device/device_backend.h"
#include "base/log.h"

namespace ebbtide {
namespace {

constexpr std::size_t kMostCosts = 1U << 16U;
// Until an operator has been timed, it is taken to touch its bytes at this speed.
constexpr double kGuessedSpeed = 500e9;
constexpr Seconds kGuessedLaunch = 5e-6;

}  // namespace

struct DeviceRuntime::Rescue {
  int attempts = 0;
  bool compacted = false;
};

void DeviceRuntime::launch(Operation& operation, const Launch& launch) {
  Lock lock(mutex_);
  stop_lingering_if_idle();
  if (!session_) {
    lock.unlock();
    return launch.kernel();
  }
  const bool outermost = !operation.in_kernel;
  if (outermost && !operation.begun) {
    operation.bound = bind(operation.context);
    follow_orders(operation);
  }
  if (outermost && operation.bound)
    defragmenter_.merge_if_due(budget(), session_->evictor(), link());
  const std::shared_ptr<OperatorCost> cost = cost_of(launch);
  const bool large = operation.begun || cost->growth.value_or(kSmallest) >= kSmallest;
  if (outermost || launch.risk == Launch::Risk::kChangesAlgorithm)
    reserve_for_kernel(operation, launch, *cost);
  OperatorCost* sampled = outermost && large && cost->wants_sample() ? cost.get() : nullptr;
  bool again = false;
  retry_on_oom(operation, [&] {
    if (std::exchange(again, true)) restore_arguments(operation);
    run(lock, operation, launch, sampled);
  });
  if (!outermost || !session_) return;
  operation.timing = cost;
  operation.peak_allocated = cost->growth.value_or(0);
  if (operation.replay) session_->count_replay(cost->seconds());
  link().advance(large ? cost->seconds() : 0);
}

// With no budget, the runtime has only the ordered storages, so most operators never begin.
void DeviceRuntime::follow_orders(const Operation& operation) {
  last_active_ = now();
  if (lingering_) streams_.insert(device_.current_stream());
  if (hints_.empty() || operation.replay) return;
  hints_.before(operation);
  if (!lingering_) return;
  hints_.after(operation);
  if (!operation.context.node) dismiss_released();
}

// An allocation that failed in here would be taken for one that a running kernel had swallowed.
void DeviceRuntime::make_hole(Bytes size) {
  kernels_ == 0 ? defragmenter_.make_hole(size) : defragmenter_.doubt();
}

std::shared_ptr<OperatorCost> DeviceRuntime::cost_of(const Launch& launch) {
  if (costs_.size() >= kMostCosts) costs_.clear();
  std::shared_ptr<OperatorCost>& cost = costs_[launch.signature];
  if (!cost) {
    cost = std::make_shared<OperatorCost>(kGuessedLaunch +
                                          static_cast<double>(launch.touched) / kGuessedSpeed);
  }
  return cost;
}

// A kernel that cannot be run again gets proof of its room, which then waits in the cache.
void DeviceRuntime::reserve_for_kernel(Operation& operation, const Launch& launch,
                                       const OperatorCost& cost) {
  Bytes room = cost.growth.value_or(launch.guess);
  if (room == 0) return;
  if (!cost.growth) {
    room =
        std::min(room, budget().limit() - storages_.unmovable_bytes() - operation.argument_bytes);
  }
  bool fits = !operation.bound || session_->evictor().make_room(room);
  // No address is revoked for a guess.
  while (!fits && cost.growth && revoke_loans()) fits = session_->evictor().make_room(room);
  if (!fits) session_->evictor().evict_all();
  if (operation.bound && cost.growth && !cost.wants_sample() && session_->counts_only_its_own() &&
      storages_.resident() + room > budget().limit()) {
    operation.peak_allocated = room;
    throw refusal_of(operation, true);
  }
  make_hole(room);
  if (launch.risk == Launch::Risk::kNone || room <= 0) return;
  if (!cost.growth) {
    budget().measure_fully();
    if (budget().memory().reserved + room + budget().headroom() <= budget().ceiling()) return;
  }
  bool moved = false;
  try {
    retry_on_oom(operation, [&] {
      if (std::exchange(moved, true)) restore_arguments(operation);
      // Small blocks come from segments of their own, and a kernel may want both kinds.
      const auto small = room > kSmallest ? device_.allocate(kSmallest) : nullptr;
      device_.allocate(room);
    });
  } catch (const BudgetError&) {
    // Several smaller blocks may still fit.
    retry_on_oom(operation, [&] { restore_arguments(operation); });
  }
}

void DeviceRuntime::restore_arguments(Operation& operation) {
  start_loads(operation);
  await_loads(operation);
  for (const Pin& pin : operation.pinned) {
    if (Storage* storage = storages_.find(pin.storage)) prepare(*storage, operation, pin.written);
  }
}

void DeviceRuntime::run(Lock& lock, Operation& operation, const Launch& launch,
                        OperatorCost* sampled) {
  const bool oom_changes_algorithm = launch.risk == Launch::Risk::kChangesAlgorithm;
  const DeviceMemory before =
      oom_changes_algorithm || sampled != nullptr ? device_.memory() : DeviceMemory();
  const std::int64_t seen_before = failures_seen_;
  const auto timed_event = [&] {
    return device_.record_event(device_.current_stream(), Device::Timed::kYes);
  };
  const DeviceEventPtr start = sampled != nullptr ? timed_event() : nullptr;

  std::exception_ptr failure;
  std::optional<Bytes> lacked;
  const bool nested = std::exchange(operation.in_kernel, true);
  ++kernels_;
  lock.unlock();
  try {
    launch.kernel();
  } catch (const NoRoom& error) {
    lacked = error.requested();
    failure = std::current_exception();
  } catch (...) {
    failure = std::current_exception();
  }
  lock.lock();
  --kernels_;
  operation.in_kernel = nested;

  const std::int64_t seen = failures_seen_ - seen_before + (lacked ? 1 : 0);
  if (session_ && oom_changes_algorithm && device_.memory().failures - before.failures > seen) {
    failures_seen_ = seen_before + device_.memory().failures - before.failures;
    const BudgetError error = out_of_memory(operation, std::max(launch.guess, operation.need()));
    throw BudgetError(
        error.what() + std::string(" Its library has switched to another algorithm, which gives "
                                   "other bits: start the process again."),
        error.needed());
  }
  if (session_ && lacked && launch.risk == Launch::Risk::kChangesArguments) {
    ++failures_seen_;
    throw out_of_memory(operation, *lacked);
  }
  if (failure) std::rethrow_exception(failure);
  if (sampled == nullptr) return;
  sampled->add_sample(start, timed_event());
  const DeviceMemory after = device_.memory();
  // A kernel from outside the framework may be a long program, whose operators each make their
  // room.
  const Bytes growth = operation.info.builtin ? after.ever_allocated - before.ever_allocated
                                              : after.allocated - before.allocated;
  sampled->growth = std::clamp<Bytes>(growth, 0, sampled->growth.value_or(kUnlimited));
}

void DeviceRuntime::retry_on_oom(Operation& operation, const std::function<void()>& work) {
  for (Rescue progress;; ++progress.attempts) {
    try {
      return work();
    } catch (const NoRoom& error) {
      ++failures_seen_;
      if (!session_) throw;
      log_debug(operation.info.name, " is out of memory: ", error.what());
      if (rescue(operation, progress, error.requested())) continue;
      // The kernel that called this one may do better from its start.
      if (operation.in_kernel && operation.info.builtin) throw;
      throw out_of_memory(operation, error.requested());
    }
  }
}

bool DeviceRuntime::rescue(Operation& operation, Rescue& progress, Bytes requested) {
  budget().measure_fully();
  const Bytes before = storages_.resident();
  // The bytes in flight may be enough. After that, each attempt frees twice as much as the last.
  const bool pending = storages_.leaving() > 0;
  const Bytes least = std::max({requested, budget().ceiling() / 64, kSmallest});
  shed_failure_ = session_->evictor().shed(pending ? 0 : least << std::min(progress.attempts, 8));
  const bool revoked =
      storages_.resident() == before && progress.attempts > 0 && revoke_loans(requested);
  if (revoked) {
    shed_failure_ = session_->evictor().shed(storages_.resident());
  }
  defragmenter_.doubt();
  make_hole(std::max(requested, operation.peak_allocated));
  if (storages_.resident() < before || progress.attempts == 0 || revoked) return true;
  if (operation.in_kernel || operation.replay || std::exchange(progress.compacted, true))
    return false;
  // Its own arguments may each be holding a large segment.
  const LiftedPins lifted(*this, operation);
  return compact();
}

BudgetError DeviceRuntime::out_of_memory(Operation& operation, Bytes requested) {
  // A disk that fails is the better explanation.
  if (const std::exception_ptr failure = std::exchange(shed_failure_, nullptr)) {
    std::rethrow_exception(failure);
  }
  operation.peak_allocated = std::max(operation.peak_allocated, requested);
  return refusal_of(operation, false);
}

}  // namespace ebbtide
