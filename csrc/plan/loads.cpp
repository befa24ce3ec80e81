#include "plan/loads.h"

#include <numeric>

#include "plan/placement.h"
#include "plan/profile.h"

namespace ebbtide {
namespace {

constexpr double kTrustedBandwidth = 0.85;

Machine cautious(const Machine& machine) {
  Machine slow = machine.slowed();
  slow.bandwidth *= kTrustedBandwidth;
  return slow;
}

}  // namespace

std::vector<Swap> schedule_swaps(const Trace& trace, const TraceIndex& index,
                                 const std::vector<Gap>& gaps, const Limits& limits,
                                 const OpStartTimes& start_times) {
  const auto size = [&](SlotIndex slot) { return trace.slots[slot].size(); };
  const std::vector<bool> to_disk = choose_for_disk(trace, gaps, limits, start_times);
  std::vector<Swap> swaps;
  std::vector<Bytes> left(trace.size() + 1);
  for (const Gap& gap : gaps) {
    swaps.push_back({.slot = gap.slot,
                     .out_at = gap.from,
                     .needed_at = gap.ends_in_use ? gap.to : kAfterStep,
                     .to_disk = to_disk[swaps.size()]});
    left[gap.from] -= size(gap.slot);
    left[gap.to] += size(gap.slot);
  }
  std::partial_sum(left.begin(), left.end(), left.begin());
  for (OpIndex op = 0; op < trace.size(); ++op) left[op] += index.demand[op];
  Profile resident(left);
  std::ranges::stable_sort(swaps, {}, &Swap::needed_at);
  const auto no_load = std::ranges::find(swaps, kAfterStep, &Swap::needed_at);

  // Backwards: the latest start at which the links deliver this load and all that follow it.
  const Machine top = cautious(limits.machine);
  const Machine disk = cautious(limits.machine.disk_link());
  Seconds deadline = start_times.back();
  Seconds disk_deadline = deadline;
  for (auto swap = std::make_reverse_iterator(no_load); swap != swaps.rend(); ++swap) {
    const Seconds needed = start_times[swap->needed_at];
    deadline = std::min(deadline, needed - top.margin);
    if (swap->to_disk) {
      disk_deadline = std::min({disk_deadline, deadline, needed - disk.margin}) -
                      disk.read_time(size(swap->slot));
    }
    deadline -= top.read_time(size(swap->slot));
    swap->in_at = position_at(start_times, std::min(deadline, disk_deadline));
  }
  // Forwards: no sooner than there is room, and in order.
  OpIndex earliest = 0;
  for (auto swap = swaps.begin(); swap != no_load; ++swap) {
    const OpIndex from = std::max({swap->in_at, swap->out_at, earliest});
    swap->in_at = resident.last_above(from, swap->needed_at, limits.memory - size(swap->slot)) + 1;
    resident.add(swap->in_at, swap->needed_at, size(swap->slot));
    earliest = swap->in_at;
  }
  std::erase_if(swaps,
                [](const Swap& swap) { return swap.in_at == swap.out_at && swap.out_at > 0; });
  return swaps;
}

OpIndex load_position(const TraceIndex& index, OpIndex needed_at, Bytes size,
                      const Machine& machine) {
  // Twice the margin, since other loads may be in the way.
  return position_at(
      index.start, index.start[needed_at] - 2 * machine.margin - cautious(machine).read_time(size));
}

}  // namespace ebbtide
