#include "plan/check.h"

#include <cmath>
#include <set>

#include "base/errors.h"
#include "plan/replays.h"

namespace ebbtide {
namespace {

// Sums of these stay far from overflow.
constexpr Bytes kLargest = Bytes{1} << 40U;
constexpr std::size_t kMostItems = 2'000'000;

[[noreturn]] void refuse(const std::string& subject, int number, const std::string& reason) {
  throw PlanError(subject + " " + std::to_string(number) + " " + reason);
}

bool is_size(Bytes size) { return size >= 0 && size <= kLargest; }
bool is_time(Seconds time) { return std::isfinite(time) && time >= 0; }
bool has_speeds(const Machine& link) {
  return link.write_speed >= 1 && link.read_speed >= 1 && link.bandwidth >= 1;
}

// Knows which gaps have been given away.
class Decisions {
 public:
  explicit Decisions(const Trace& trace) : trace_(trace) {}

  // Returns the next use.
  OpIndex add(const char* verb, SlotIndex id, OpIndex at, const TraceIndex& index) {
    const auto fail = [&](const std::string& reason) {
      refuse("storage", id,
             std::string("is ") + verb + " at position " + std::to_string(at) + ", but " + reason);
    };
    if (id < 0 || id >= std::ssize(trace_.slots)) {
      fail("the trace has only " + std::to_string(trace_.slots.size()) + " storages");
    }
    const Slot& slot = trace_.slots[id];
    if (at < 0 || at > trace_.size()) {
      fail("the step has positions 0 to " + std::to_string(trace_.size()));
    }
    if (at <= slot.born) fail("it is only made by operator " + std::to_string(slot.born));
    if (at >= slot.end) fail("it is freed at " + std::to_string(slot.end));
    if (!slot.plannable) fail("it is not movable");
    const OpIndex next = index.next_use(id, at);
    if (next == at) fail("that operator, or a replay for it, uses it");
    if (!taken_.emplace(id, next).second) fail("it is already swapped or dropped in that gap");
    return next;
  }

 private:
  const Trace& trace_;
  std::set<std::pair<SlotIndex, OpIndex>> taken_;
};

void check_drops(const Plan& plan, const Trace& trace, const Limits& limits) {
  if (!plan.drops.empty() && !limits.recompute) throw PlanError("it drops, but recompute is off");
  const TraceIndex index(trace);
  Decisions decisions(trace);
  for (const Drop& drop : plan.drops) {
    const OpIndex next = decisions.add("dropped", drop.slot, drop.at, index);
    if (!trace.slots[drop.slot].droppable) refuse("storage", drop.slot, "is not droppable");
    if (next == kAfterStep && trace.slots[drop.slot].survives()) {
      refuse("storage", drop.slot, "would stay dropped past the step's end");
    }
  }
}

}  // namespace

void check_trace(const Trace& trace) {
  if (trace.ops.size() > kMostItems || trace.slots.size() > kMostItems) {
    throw PlanError("it has more than " + std::to_string(kMostItems) + " operators or storages");
  }
  for (SlotIndex id = 0; id < std::ssize(trace.slots); ++id) {
    const Slot& slot = trace.slots[id];
    if (!is_size(slot.size())) refuse("storage", id, "has a size outside 0 to 1 TiB");
    if (slot.born < kBeforeStep || slot.born >= trace.size() || slot.end <= slot.born ||
        (!slot.survives() && slot.end > trace.size())) {
      refuse("storage", id, "is not born and then freed within the step");
    }
  }
  for (OpIndex at = 0; at < trace.size(); ++at) {
    const Op& op = trace.ops[at];
    if (!is_time(op.seconds) || !is_time(op.replay_seconds.value_or(0)) || !is_size(op.scratch) ||
        !is_size(op.fixed)) {
      refuse("operator", at, "has a time or size that is negative or too large");
    }
    for (int i = 0; i < std::ssize(op.uses); ++i) {
      const SlotIndex id = op.uses[i].slot;
      const auto fail = [&](const char* reason) {
        refuse("operator", at, "names storage " + std::to_string(id) + ", which " + reason);
      };
      if (id < 0 || id >= std::ssize(trace.slots)) fail("does not exist");
      const Slot& slot = trace.slots[id];
      if (slot.born > at || slot.end <= at) fail("is not alive then");
      if (i >= op.arguments && slot.born != at) fail("another operator makes");
    }
  }
}

void check_limits(const Limits& limits) {
  const Machine& machine = limits.machine;
  const bool sizes =
      std::abs(limits.memory) <= kUnlimited / 4 && limits.disk >= 0 && limits.host >= 0;
  const bool speeds = has_speeds(machine) && has_speeds(machine.disk_link());
  if (!sizes || !speeds || !is_time(machine.margin) || !is_time(machine.latency) ||
      !is_time(machine.cost_per_transfer) || !is_time(machine.cost_per_byte) ||
      !is_time(machine.cost_per_drop)) {
    throw PlanError("speeds must be at least 1, and space, times and costs at least 0");
  }
  if (std::isnan(machine.trust) || machine.trust < 0.01 || machine.trust > 1) {
    throw PlanError("trust is " + std::to_string(machine.trust) + ", but must be from 0.01 to 1");
  }
}

Plan checked(Plan plan, const Trace& trace, const Limits& limits) {
  check_drops(plan, trace, limits);
  const Folded step = Replays(trace, limits.machine).fold(plan.drops);
  Decisions decisions(trace);
  for (const Hole& hole : step.trace.holes) {
    // Another drop's replay may ask for it at once.
    if (hole.from < hole.to) decisions.add("dropped", hole.slot, hole.from, step.index);
  }
  if (!plan.swaps.empty() && limits.disk == 0) throw PlanError("it swaps, but there is no disk");
  for (Swap& swap : plan.swaps) {
    swap.needed_at = decisions.add("swapped out", swap.slot, swap.out_at, step.index);
    if (swap.to_disk && !limits.has_disk_behind_host()) {
      refuse("storage", swap.slot,
             "has a swap with far=True, but there is no tier beyond the host");
    }
    if (swap.in_at == kAfterStep) swap.in_at = swap.needed_at;
    if (swap.in_at < swap.out_at || swap.in_at > swap.needed_at) {
      refuse("storage", swap.slot,
             "is loaded at position " + std::to_string(swap.in_at) +
                 ", which is not between its write and its next use");
    }
  }
  std::ranges::stable_sort(plan.swaps, {}, &Swap::needed_at);
  return plan;
}

}  // namespace ebbtide
