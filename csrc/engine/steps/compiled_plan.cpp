#include "engine/steps/compiled_plan.h"

#include "base/log.h"
#include "plan/loads.h"

namespace ebbtide {

CompiledPlan::CompiledPlan(const Trace& trace, Plan chosen, const Limits& made_for,
                           Bytes host_to_come)
    : plan(std::move(chosen)),
      limits(made_for),
      roomy_peak(TraceIndex(trace).peak()),
      step(Replays(trace, limits.machine).fold(plan.drops)),
      prediction(simulate(step, plan.swaps, limits)),
      interim(host_to_come > 0),
      host_wanted(std::max(prediction.host_peak, host_to_come)),
      by_slot(trace.slots.size()) {
  for (const Hole& hole : step.trace.holes) {
    if (hole.from < hole.to) evictions.push_back({hole.slot, true, hole.from, hole.to});
  }
  if (limits.machine.steady()) find_first_needed();
  for (const Swap& swap : plan.swaps) {
    by_slot[swap.slot].push_back(&swap);
    if (swap.out_at == 0 && is_needed_at_start(swap.slot)) continue;
    evictions.push_back({swap.slot, false, swap.out_at, swap.in_at, swap.to_disk});
  }
  std::ranges::stable_sort(evictions, {}, &Eviction::from);
  if (!debug_logging()) return;
  const Machine& machine = limits.machine;
  log_debug("plan for ", trace.size(), " operators that need ", format_size(roomy_peak), " in ",
            format_size(limits.memory), ": recompute ", format_size(prediction.recomputed),
            ", swap out ", format_size(prediction.swapped_out), " at ",
            format_size(static_cast<Bytes>(machine.write_speed)), "/s, read at ",
            format_size(static_cast<Bytes>(machine.read_speed)), "/s; predicted peak ",
            format_size(prediction.peak), ", step ", prediction.seconds, " s, of which replays ",
            prediction.replay, " s, stalls ", prediction.stall, " s, transfers' cost ",
            prediction.interference_seconds, " s, at ", machine.cost_per_byte * kGiB,
            " s a GiB; host ", format_size(prediction.host_peak));
}

// The planner starts every load within its step, and so expects the first operators to wait.
void CompiledPlan::find_first_needed() {
  std::vector<std::pair<OpIndex, SlotIndex>> first_uses;
  for (const Swap& swap : plan.swaps) {
    const Slot& slot = step.trace.slots[swap.slot];
    if (slot.carried() && slot.survives() && swap.needed_at == kAfterStep) {
      first_uses.emplace_back(step.index.next_use(swap.slot, 0), swap.slot);
    }
  }
  std::ranges::sort(first_uses);
  Bytes size = 0;
  for (const auto& [use, slot] : first_uses) {
    const Bytes own = step.trace.slots[slot].size();
    if (use == kAfterStep || step.index.start[use] > limits.machine.read_time(size + own) ||
        size + own > limits.memory / 8) {
      break;
    }
    size += own;
    first_needed_.insert(slot);
  }
  next_steps_loads_at = load_position(step.index, step.trace.size(), size, limits.machine);
}

std::vector<CompiledPlan::Eviction> CompiledPlan::due(OpIndex position, bool overdue) const {
  const auto first = std::ranges::lower_bound(evictions, position, {}, &Eviction::from);
  const auto last = std::ranges::upper_bound(evictions, position, {}, &Eviction::from);
  std::vector<Eviction> found;
  if (overdue) {
    std::copy_if(evictions.begin(), first, std::back_inserter(found),
                 [&](const Eviction& eviction) { return eviction.until > position; });
  }
  found.insert(found.end(), first, last);
  return found;
}

}  // namespace ebbtide
