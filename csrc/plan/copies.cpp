#include "plan/copies.h"

#include <algorithm>

namespace ebbtide {

Copies::Copies(const Trace& trace, const std::vector<Gap>& gaps) {
  std::vector<std::vector<OpIndex>> writers(trace.slots.size());
  for (OpIndex op = 0; op < trace.size(); ++op) {
    for (const Use& use : trace.ops[op].uses) {
      if (use.writes) writers[use.slot].push_back(op);
    }
  }
  std::vector<std::vector<int>> of_slot(trace.slots.size());
  for (const Gap& gap : gaps) {
    const Slot& slot = trace.slots[gap.slot];
    const std::vector<OpIndex>& changes = writers[gap.slot];
    const auto next = std::ranges::lower_bound(changes, gap.from);
    Copy copy{.slot = gap.slot,
              .from = gap.from,
              .until = next == changes.end() ? std::min(slot.end, trace.size()) : *next + 1};
    if (slot.carried() && slot.survives()) {
      if (changes.empty()) {
        copy = {.slot = gap.slot, .from = 0, .until = trace.size(), .constant = true};
      } else if (next == changes.begin() || next == changes.end()) {
        copy.until = trace.size() + changes.front() + 1;
        if (next == changes.begin()) copy.from += trace.size();
      }
    }
    std::vector<int>& known = of_slot[gap.slot];
    const auto same = std::ranges::find(known, copy.until, [&](int id) { return all[id].until; });
    if (same != known.end()) {
      all[*same].from = std::min(all[*same].from, copy.from);
      of_gap.push_back(*same);
    } else {
      // Only the latest can be shared again, and the first, which the step's last gaps return to.
      if (known.size() == 2) known.pop_back();
      of_gap.push_back(known.emplace_back(static_cast<int>(all.size())));
      all.push_back(copy);
    }
  }
}

}  // namespace ebbtide
