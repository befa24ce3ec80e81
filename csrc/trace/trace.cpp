#include "trace/trace.h"

#include <algorithm>

namespace ebbtide {

int Trace::count(SavePolicy policy) const {
  return static_cast<int>(std::ranges::count(slots, policy, &Slot::policy));
}

TraceIndex::TraceIndex(const Trace& trace)
    : uses(trace.slots.size()),
      start(trace.size() + 1),
      demand(trace.size()),
      growth(trace.size()) {
  std::vector<Bytes> change(trace.size() + 1);
  for (const Slot& slot : trace.slots) {
    const OpIndex from = std::max(slot.born, 0);
    const OpIndex to = std::min(slot.end, trace.size());
    if (from >= to) continue;
    change[from] += slot.size();
    change[to] -= slot.size();
    if (!slot.carried()) growth[from] += slot.size();
  }
  for (const Hole& hole : trace.holes) {
    const Slot& slot = trace.slots[hole.slot];
    change[hole.from] -= slot.size();
    change[hole.to] += slot.size();
    if (hole.to < std::min(slot.end, trace.size())) growth[hole.to] += slot.size();
  }
  Bytes live = 0;
  for (OpIndex i = 0; i < trace.size(); ++i) {
    const Op& op = trace.ops[i];
    live += change[i];
    const Bytes scratch = std::max(op.scratch, op.replay_scratch);
    demand[i] = live + scratch + op.fixed;
    growth[i] += scratch;
    start[i + 1] = start[i] + op.seconds;
    for (const Use& use : op.uses) {
      if (uses[use.slot].empty() || uses[use.slot].back() != i) uses[use.slot].push_back(i);
    }
  }
}

OpIndex TraceIndex::next_use(SlotIndex slot, OpIndex op) const {
  const auto found = std::ranges::lower_bound(uses[slot], op);
  return found == uses[slot].end() ? kAfterStep : *found;
}

Bytes TraceIndex::peak() const { return demand.empty() ? 0 : std::ranges::max(demand); }

}  // namespace ebbtide
