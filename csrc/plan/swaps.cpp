#include "plan/swaps.h"

#include <algorithm>
#include <queue>

#include "plan/profile.h"

namespace ebbtide {
namespace {

// Aims at the limit less the slack, and leaves the rest for early loads.
class Draft {
 public:
  Draft(const Trace& trace, const TraceIndex& index, const std::vector<Gap>& gaps,
        const Limits& limits, Bytes slack)
      : trace_(trace),
        index_(index),
        gaps_(gaps),
        limits_(limits),
        target_(limits.memory - slack),
        space_(limits.space()),
        resident_(index.demand),
        chosen_(gaps.size()) {
    Bytes all = 0;
    for (const Slot& slot : trace.slots) all += slot.size();
    if (space_ < all) on_disk_.emplace(std::vector<Bytes>(trace.size() + 1));
    for (int id = 0; id < std::ssize(gaps); ++id) {
      if (gaps[id].ordered && (!on_disk_ || fits(gaps[id], *on_disk_, space_)))
        set_chosen(id, true);
    }
  }

  std::vector<Gap> make(Bytes spared_below) {
    if (spared_below > 0) {
      choose(target_, [&](const Gap& gap) { return is_cheap(gap) && size(gap) >= spared_below; });
    }
    choose(target_, [&](const Gap& gap) { return is_cheap(gap); });
    choose(limits_.memory,
           [&](const Gap& gap) { return can_hide(gap) && policy(gap) == SavePolicy::kPreferKeep; });
    return finish();
  }

  std::vector<Gap> complete(const std::vector<bool>& reserved) {
    for (int id = 0; id < std::ssize(gaps_); ++id) {
      if (reserved[id] && !chosen_[id]) set_chosen(id, true);
    }
    return finish();
  }

 private:
  std::vector<Gap> finish() {
    choose(limits_.memory, [&](const Gap& gap) { return policy(gap) != SavePolicy::kKeep; });
    choose(limits_.memory, [](const Gap&) { return true; });
    prune();
    std::vector<Gap> chosen;
    for (std::size_t id = 0; id < gaps_.size(); ++id) {
      if (chosen_[id]) chosen.push_back(gaps_[id]);
    }
    return chosen;
  }

  Bytes size(const Gap& gap) const { return trace_.slots[gap.slot].size(); }

  SavePolicy policy(const Gap& gap) const { return trace_.slots[gap.slot].policy; }
  bool is_cheap(const Gap& gap) const { return can_hide(gap) && !trace_.slots[gap.slot].wanted(); }

  Seconds length(const Gap& gap) const {
    const auto own = [&](const Gap& part) {
      return index_.start[part.to] - index_.start[part.from];
    };
    return own(gap) + (gap.twin >= 0 ? own(gaps_[gap.twin]) : 0);
  }

  bool can_hide(const Gap& gap) const {
    const Machine& machine = limits_.machine;
    return machine.trust * length(gap) >
           machine.write_time(size(gap)) + machine.read_time(size(gap));
  }

  // Whether the gap, and its twin, can be added to `profile` within `bound`.
  bool fits(const Gap& gap, const Profile& profile, Bytes bound) const {
    const auto part_fits = [&](const Gap& part) {
      return profile.max(part.from, part.to) + size(gap) <= bound;
    };
    return part_fits(gap) && (gap.twin < 0 || part_fits(gaps_[gap.twin]));
  }

  void set_chosen(int first, bool chosen) {
    for (const int id : {first, gaps_[first].twin}) {
      if (id < 0) continue;
      chosen_[id] = chosen;
      const Bytes away = chosen ? size(gaps_[id]) : -size(gaps_[id]);
      resident_.add(gaps_[id].from, gaps_[id].to, -away);
      if (on_disk_) on_disk_->add(gaps_[id].from, gaps_[id].to, away);
    }
  }

  // Belady's rule: wherever too much is resident, swap the gap whose next use is farthest.
  template <typename Filter>
  void choose(Bytes bound, Filter eligible) {
    std::priority_queue<std::pair<OpIndex, int>> open;  // of equals, the oldest
    int next = 0;
    for (OpIndex op = resident_.first_above(0, bound); op < trace_.size();
         op = resident_.first_above(op + 1, bound)) {
      for (; next < std::ssize(gaps_) && gaps_[next].from <= op; ++next) {
        if (gaps_[next].to > op && eligible(gaps_[next])) open.emplace(gaps_[next].horizon, -next);
      }
      Bytes excess = resident_.max(op, op + 1) - bound;
      for (; excess > 0 && !open.empty(); open.pop()) {
        const int id = -open.top().second;
        if (chosen_[id] || gaps_[id].to <= op) continue;
        if (on_disk_ && !fits(gaps_[id], *on_disk_, space_)) continue;
        set_chosen(id, true);
        order_.push_back(id);
        excess -= size(gaps_[id]);
      }
    }
  }

  // Later choices make some earlier ones needless. Short gaps are the hardest to hide.
  void prune() {
    std::ranges::stable_sort(order_, {}, [&](int id) { return length(gaps_[id]); });
    for (const int id : order_) {
      const Gap& gap = gaps_[id];
      if (fits(gap, resident_, can_hide(gap) ? target_ : limits_.memory)) set_chosen(id, false);
    }
  }

  const Trace& trace_;
  const TraceIndex& index_;
  const std::vector<Gap>& gaps_;
  const Limits& limits_;
  const Bytes target_;
  const Bytes space_;
  Profile resident_;
  std::optional<Profile> on_disk_;  // only if the disk could fill
  std::vector<bool> chosen_;
  std::vector<int> order_;
};

}  // namespace

std::vector<Swap> choose_swaps(const Trace& trace, const TraceIndex& index,
                               const std::vector<Gap>& gaps, const Limits& limits,
                               const SwapStyle& style) {
  return schedule_swaps(trace, index,
                        Draft(trace, index, gaps, limits, style.slack).make(style.spared_below),
                        limits, index.start);
}

std::vector<Gap> complete_swaps(const Trace& trace, const TraceIndex& index,
                                const std::vector<Gap>& gaps, const Limits& limits,
                                const std::vector<bool>& reserved) {
  return Draft(trace, index, gaps, limits, 0).complete(reserved);
}

}  // namespace ebbtide
