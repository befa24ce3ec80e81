#include "plan/gaps.h"

#include <algorithm>
#include <span>

namespace ebbtide {
namespace {

// One at the step's start comes before the order.
void mark_longest(std::span<Gap> gaps) {
  const auto length = [](const Gap& gap) { return gap.from > 0 ? gap.to - gap.from : 0; };
  const auto longest = std::ranges::max_element(gaps, {}, length);
  if (longest != gaps.end()) longest->ordered = longest->from > 0;
}

}  // namespace

std::vector<Gap> find_gaps(const Trace& trace, const TraceIndex& index,
                           const std::vector<bool>& spared) {
  const OpIndex size = trace.size();
  std::vector<Gap> gaps;
  for (SlotIndex id = 0; id < std::ssize(trace.slots); ++id) {
    const Slot& slot = trace.slots[id];
    const std::vector<OpIndex>& uses = index.uses[id];
    if (!slot.plannable || (uses.empty() && !slot.carried())) continue;
    if (!spared.empty() && spared[id]) continue;
    const std::size_t first = gaps.size();
    OpIndex from = slot.carried() ? 0 : uses.front();
    for (const OpIndex use : uses) {
      if (from < use) {
        gaps.push_back({.slot = id, .from = from, .to = use, .ends_in_use = true, .horizon = use});
      }
      from = use + 1;
    }
    if (slot.policy == SavePolicy::kSwap) mark_longest(std::span(gaps).subspan(first));
    const OpIndex to = std::min(slot.end, size);
    const bool lasting = slot.carried() && slot.survives();
    const OpIndex horizon = !lasting ? to : size + (uses.empty() ? size : uses.front());
    // A lasting slot's tail may be empty and still starts the write for the next step's head.
    if (from < to || lasting)
      gaps.push_back({.slot = id, .from = from, .to = to, .horizon = horizon});
  }
  if (!trace.holes.empty()) {
    std::vector<std::pair<SlotIndex, OpIndex>> dropped;
    dropped.reserve(trace.holes.size());
    for (const Hole& hole : trace.holes) dropped.emplace_back(hole.slot, hole.to);
    std::ranges::sort(dropped);
    std::erase_if(gaps, [&](const Gap& gap) {
      return std::ranges::binary_search(dropped, std::pair(gap.slot, gap.to));
    });
  }
  std::ranges::stable_sort(gaps, {}, &Gap::from);

  std::vector<int> heads(trace.slots.size(), -1);
  for (int i = 0; i < std::ssize(gaps); ++i) {
    Gap& gap = gaps[i];
    const Slot& slot = trace.slots[gap.slot];
    if (!slot.carried() || !slot.survives()) continue;
    if (gap.from == 0) {
      heads[gap.slot] = i;
    } else if (!gap.ends_in_use && heads[gap.slot] >= 0) {
      gap.twin = heads[gap.slot];
      gaps[gap.twin].twin = i;
    }
  }
  return gaps;
}

}  // namespace ebbtide
