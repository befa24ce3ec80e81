#include "plan/placement.h"

#include <array>
#include <numeric>

#include "plan/copies.h"
#include "plan/profile.h"

namespace ebbtide {
namespace {

class Placement {
 public:
  Placement(const Trace& trace, const std::vector<Gap>& gaps, const Limits& limits,
            const OpStartTimes& start_times)
      : trace_(trace),
        limits_(limits),
        copies_(trace, gaps),
        on_host_(std::vector<Bytes>(trace.size() + 1)),
        to_disk_(copies_.all.size()),
        order_(to_disk_.size()) {
    // A copy is written once, but read after each of its gaps. One that never changes is written
    // once for all steps, which spares the disk.
    std::vector<Seconds> away(to_disk_.size());
    std::vector<int> reads(to_disk_.size());
    for (std::size_t i = 0; i < gaps.size(); ++i) {
      away[copies_.of_gap[i]] += start_times[gaps[i].to] - start_times[gaps[i].from];
      reads[copies_.of_gap[i]] += gaps[i].ends_in_use ? 1 : 0;
    }
    std::iota(order_.begin(), order_.end(), 0);
    std::ranges::stable_sort(order_, std::greater(), [&](int id) {
      return std::pair(copies_.all[id].constant, away[id] / std::max(reads[id], 1));
    });
    for (const int id : order_) hold(id, size(id));
  }

  std::vector<bool> make() {
    if (on_host_.max(0, trace_.size()) > limits_.host) {
      const Bytes capacity = limits_.host - limits_.staging();
      for (const int id : order_) {
        if (most_beside(id) > capacity) set_to_disk(id, true);
      }
      // Later choices make some earlier ones needless.
      for (auto id = order_.rbegin(); id != order_.rend(); ++id) {
        if (to_disk_[*id] && most_beside(*id) + size(*id) <= capacity) set_to_disk(*id, false);
      }
    }
    std::vector<bool> of_gap;
    of_gap.reserve(copies_.of_gap.size());
    for (const int id : copies_.of_gap) of_gap.push_back(to_disk_[id]);
    return of_gap;
  }

 private:
  Bytes size(int id) const { return trace_.slots[copies_.all[id].slot].size(); }

  void set_to_disk(int id, bool to_disk) {
    to_disk_[id] = to_disk;
    hold(id, to_disk ? -size(id) : size(id));
  }

  // The operators that a copy lasts for: in the step that writes it, and in the next.
  using Range = std::pair<OpIndex, OpIndex>;
  std::array<Range, 2> ranges(int id) const {
    const Copies::Copy& copy = copies_.all[id];
    const OpIndex end = trace_.size();
    return {Range(copy.from, std::min(copy.until, end)),
            Range(std::max(copy.from - end, 0), copy.until - end)};
  }

  void hold(int id, Bytes amount) {
    for (const auto& [from, to] : ranges(id)) on_host_.add(from, to, amount);
  }

  Bytes most_beside(int id) const {
    Bytes most = 0;
    for (const auto& [from, to] : ranges(id)) most = std::max(most, on_host_.max(from, to));
    return most;
  }

  const Trace& trace_;
  const Limits& limits_;
  const Copies copies_;
  Profile on_host_;
  std::vector<bool> to_disk_;  // for each copy
  std::vector<int> order_;     // of copies, the first for the disk first
};

}  // namespace

std::vector<bool> choose_for_disk(const Trace& trace, const std::vector<Gap>& gaps,
                                  const Limits& limits, const OpStartTimes& start_times) {
  if (!limits.has_disk_behind_host()) return std::vector<bool>(gaps.size());
  return Placement(trace, gaps, limits, start_times).make();
}

}  // namespace ebbtide
