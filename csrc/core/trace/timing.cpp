#include "trace/timing.h"

#include <algorithm>
#include <unordered_map>

namespace ebbtide {

void settle_times(Trace& trace, Seconds stolen) {
  Seconds total = 0;
  std::unordered_map<Hash, std::vector<Seconds*>> alike;
  for (Op& op : trace.ops) {
    total += op.seconds;
    if (!op.replay_seconds) continue;
    Hash shape = op.signature;
    for (const Use& use : op.uses) shape = mix(shape, trace.slots[use.slot].size());
    alike[shape].push_back(&*op.replay_seconds);
  }
  const double share = total > 0 ? std::max(1 - stolen / total, 0.5) : 1;
  for (Op& op : trace.ops) op.seconds *= share;
  for (auto& [shape, times] : alike) {
    const auto middle = times.begin() + (std::ssize(times) - 1) / 2;
    std::ranges::nth_element(times, middle, {}, [](const Seconds* time) { return *time; });
    const Seconds median = **middle;
    for (Seconds* time : times) *time = median;
  }
}

}  // namespace ebbtide
