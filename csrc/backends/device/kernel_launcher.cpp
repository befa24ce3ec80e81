#include "backends/device/kernel_launcher.h"

#include "engine/refusal.h"

namespace ebbtide {

namespace {

constexpr int kMostEvictionsForHole = 12;

}  // namespace

void KernelLauncher::launch(Operation& operation, const Launch& launch) {
  const bool outermost = !operation.in_kernel;
  if (outermost && operation.bound) defragmenter_.merge_if_due();
  const std::shared_ptr<OperatorCost> cost = costs_.cost_of(launch);
  if (launch.is_block) cost->growth = launch.guess;
  const bool large =
      operation.begun || cost->growth.value_or(Engine::kSmallest) >= Engine::kSmallest;
  const bool reserves = outermost || launch.risk == Launch::Risk::kChangesAlgorithm;
  const bool has_room = !reserves || reserve_for_kernel(operation, launch, *cost);

  OperatorCost* sampled = outermost && large && cost->wants_sample() ? cost.get() : nullptr;
  bool again = false;
  const auto with_retries = [&] {
    oom_.retry_on_oom(operation, [&] {
      if (std::exchange(again, true)) restore_arguments(operation);
      run(operation, launch, sampled);
    });
  };
  if (has_room || !oom_.may_grow_for(operation)) {
    with_retries();
  } else {
    engine_.evictor().evict_all();
    context_.device.empty_cache();
    oom_.grow_for(with_retries);
  }
  if (!outermost) return;

  if (launch.is_block) {
    if (!operation.blocks) operation.blocks = std::make_shared<TotalTiming>();
    operation.blocks->add(cost);
    operation.timing = operation.blocks;
  } else {
    operation.timing = cost;
    operation.peak_allocated = cost->growth.value_or(0);
  }
  if (operation.recomputes) engine_.session().count_replay(cost->seconds());
  context_.session->host.advance(large ? cost->seconds() : 0);
}

bool KernelLauncher::reserve_for_kernel(Operation& operation, const Launch& launch,
                                        const OperatorCost& cost) {
  const StorageTable& storages = engine_.storages();
  DeviceBudget& budget = context_.budget();
  Evictor& evictor = engine_.evictor();
  // Too little room is only slow, unless the kernel cannot be retried.
  const Bytes estimate = cost.estimated_growth().value_or(launch.guess);
  const bool trusted = launch.risk == Launch::Risk::kNone ||
                       (launch.risk == Launch::Risk::kChangesArguments && cost.is_interpolated());
  Bytes room = cost.growth.value_or(trusted ? estimate : std::max(estimate, launch.guess));
  if (room == 0) return true;
  const Bytes wanted = room;
  if (!cost.growth) {
    room = std::min(room, engine_.session().room() - operation.argument_bytes);
  }

  bool fits = !operation.bound || evictor.make_room(room);
  // No address is revoked for a guess.
  while (!fits && cost.growth && loans_.revoke()) fits = evictor.make_room(room);
  if (!fits) evictor.evict_all();
  if (operation.bound && cost.growth && !cost.wants_sample() &&
      engine_.session().counts_only_its_own() && storages.resident() + room > budget.limit()) {
    operation.peak_allocated = room;
    throw refusal_of(engine_.session(), operation, true);
  }
  if (room <= budget.ceiling() / 8) {
    const Bytes block = defragmenter_.lacks_hole(room) ? room / cost.blocks : 0;
    // A failed allocation would make the host wait for the device, and empty the allocator's cache.
    for (int round = 0; round < kMostEvictionsForHole && defragmenter_.lacks_hole(block); ++round) {
      if (round == 0) budget.note_lacked_hole();
      evictor.free_some(block);
    }
  } else if (!defragmenter_.make_hole(room) && !operation.in_kernel && !operation.replay) {
    defragmenter_.make_hole_among_arguments(operation, room);
    oom_.retry_on_oom(operation, [&] { restore_arguments(operation); });
  }
  if (launch.risk == Launch::Risk::kNone) return true;
  if (room <= 0 || (room < wanted && oom_.may_grow_for(operation))) return false;
  if (!cost.growth) {
    budget.measure_fully();
    if (budget.reserved() + room + budget.headroom() <= budget.ceiling()) return true;
  }
  return prove_room(operation, room);
}

// This kernel can't be retried, so allocate and free its memory now: the caching allocator will
// then have it.
bool KernelLauncher::prove_room(Operation& operation, Bytes room) {
  bool moved = false;
  try {
    oom_.retry_on_oom(
        operation,
        [&] {
          if (std::exchange(moved, true)) restore_arguments(operation);
          // Small blocks come from segments of their own, and a kernel may want both kinds.
          const auto small =
              room > Engine::kSmallest ? context_.device.allocate(Engine::kSmallest) : nullptr;
          context_.device.allocate(room);
        },
        OomHandler::Need::kOptional);
    return true;
  } catch (const BudgetError&) {
    // Several smaller blocks may still fit.
    oom_.retry_on_oom(operation, [&] { restore_arguments(operation); });
    return false;
  }
}

void KernelLauncher::restore_arguments(Operation& operation) {
  engine_.start_loads(operation);
  engine_.await_loads(operation);
  for (const Pin& pin : operation.pinned) {
    if (Storage* storage = engine_.storages().find(pin.storage)) {
      engine_.backend().prepare(*storage, operation, pin.written || pin.allocated);
    }
  }
}

void KernelLauncher::run(Operation& operation, const Launch& launch, OperatorCost* sampled) {
  Device& device = context_.device;
  const bool may_swallow_oom = launch.risk == Launch::Risk::kChangesAlgorithm;
  const DeviceMemory before =
      may_swallow_oom || sampled != nullptr ? device.memory() : DeviceMemory();
  const std::int64_t seen_before = oom_.failures_seen;
  const auto timed_event = [&] {
    return device.record_event(device.current_stream(), Device::Timed::kYes);
  };
  const DeviceEventPtr start = sampled != nullptr ? timed_event() : nullptr;

  std::exception_ptr failure;
  std::optional<Bytes> lacked;
  const bool nested = std::exchange(operation.in_kernel, true);
  ++context_.running_kernels;
  try {
    engine_.lock().unlocked([&] { launch.kernel(); });
  } catch (const NoRoom& error) {
    if (!error.is_foreign_to(&device)) lacked = error.requested();
    failure = std::current_exception();
  } catch (...) {
    failure = std::current_exception();
  }
  --context_.running_kernels;
  operation.in_kernel = nested;

  if (may_swallow_oom && engine_.has_session()) {
    const std::int64_t failures = device.memory().failures - before.failures;
    if (failures > oom_.failures_seen - seen_before + (lacked ? 1 : 0)) {
      oom_.failures_seen = seen_before + failures;
      const BudgetError error =
          oom_.out_of_memory(operation, std::max(launch.guess, operation.need()));
      throw BudgetError(
          error.what() + std::string(" Its library has switched to another algorithm, which gives "
                                     "other bits: start the process again."),
          error.needed());
    }
  }
  if (lacked && launch.risk == Launch::Risk::kChangesArguments && engine_.has_session()) {
    ++oom_.failures_seen;
    throw oom_.out_of_memory(operation, *lacked);
  }
  if (failure) std::rethrow_exception(failure);
  if (sampled == nullptr) return;

  sampled->add_sample(start, timed_event());
  const DeviceMemory after = device.memory();
  sampled->blocks = std::max<std::int64_t>(after.large_allocations - before.large_allocations, 1);
  // A kernel from outside the framework may be a long program, whose operators each make their
  // room.
  const Bytes growth = operation.info.builtin || operation.info.self_contained
                           ? after.ever_allocated - before.ever_allocated
                           : after.allocated - before.allocated;
  sampled->growth = std::clamp<Bytes>(growth, 0, sampled->growth.value_or(kUnlimited));
}

}  // namespace ebbtide
