#include "plan/drops.h"

#include <cmath>
#include <queue>
#include <utility>

#include "plan/gaps.h"
#include "plan/profile.h"

namespace ebbtide {
namespace {

// These bound the work for one candidate.
constexpr std::size_t kMostPulled = 64;
constexpr std::size_t kMostDependents = 64;

// A sweep does not see temporaries, so it is repeated on the exact demand.
constexpr int kMostSweeps = 4;

}  // namespace

DropPlanner::DropPlanner(const Trace& trace, const TraceIndex& index, const Replays& replays)
    : trace_(trace),
      index_(index),
      replays_(replays),
      peak_(static_cast<OpIndex>(std::ranges::max_element(index.demand) - index.demand.begin())),
      of_slot_(trace.slots.size()),
      dependents_(trace.slots.size()) {
  for (const Gap& gap : find_gaps(trace, index)) {
    prices_.push_back(std::numeric_limits<double>::infinity());
    const Slot& slot = trace.slots[gap.slot];
    if (!slot.droppable || (!gap.ends_in_use && slot.survives())) continue;
    auto cost = replays.cost(gap.slot, gap.ends_in_use ? gap.to : gap.to - 1);
    if (!cost) continue;
    const int id = static_cast<int>(candidates_.size());
    of_slot_[gap.slot].push_back(id);
    for (const SlotIndex input : cost->inputs) {
      if (dependents_[input].size() < kMostDependents) dependents_[input].push_back(id);
    }
    // What is never used again is rebuilt only if another drop asks for it.
    const Seconds seconds = gap.ends_in_use ? cost->seconds : cost->seconds / 16;
    prices_.back() = (slot.wanted() ? kPriceOfPreference : 1) * seconds /
                     static_cast<double>(std::max<Bytes>(slot.size(), 1));
    candidates_.push_back({.gap = static_cast<int>(prices_.size()) - 1,
                           .slot = gap.slot,
                           .from = gap.from,
                           .to = gap.to,
                           .price = prices_.back(),
                           .ends_in_use = gap.ends_in_use,
                           .inputs = std::move(cost->inputs)});
  }
}

std::vector<Drop> DropPlanner::options() const {
  std::vector<Drop> drops;
  drops.reserve(candidates_.size());
  for (const Candidate& candidate : candidates_) drops.push_back({candidate.slot, candidate.from});
  return drops;
}

class DropPlanner::Draft {
 public:
  Draft(const DropPlanner& planner, Bytes target, const Style& style,
        const LinkReservation& reservation)
      : planner_(planner),
        all_(planner.candidates_),
        target_(target),
        style_(style),
        booking_(reservation),
        demand_(relieved(planner.index_.demand)),
        back_(all_.size(), kKept),
        rebuilt_(demand_.size() + 1),
        over_(demand_.size() + 1) {
    for (std::size_t op = 0; op < demand_.size(); ++op) {
      over_[op + 1] = over_[op] + (demand_[op] > target ? 1 : 0);
    }
  }

  std::vector<Drop> make() {
    settle();
    if (prune()) {
      measure();
      settle();
    }
    return drops();
  }

 private:
  static constexpr OpIndex kKept = -1;

  Bytes size(int id) const { return planner_.trace_.slots[all_[id].slot].size(); }

  std::vector<Bytes> relieved(std::vector<Bytes> demand) const {
    for (std::size_t op = 0; op < booking_.relief.size(); ++op) demand[op] -= booking_.relief[op];
    return demand;
  }

  bool is_reserved(int id) const { return !booking_.gaps.empty() && booking_.gaps[all_[id].gap]; }

  double rank(int id) const {
    const int covered = over_[all_[id].to] - over_[all_[id].from];
    return all_[id].price / std::pow(std::max(covered, 1), style_.patience);
  }

  std::vector<Drop> drops() const {
    std::vector<Drop> chosen;
    for (std::size_t id = 0; id < all_.size(); ++id) {
      if (back_[id] != kKept) chosen.push_back({.slot = all_[id].slot, .at = all_[id].from});
    }
    return chosen;
  }

  void settle() {
    for (int round = 0; round < kMostSweeps && sweep(); ++round) measure();
  }

  // Replaces the estimates by what the replays really do.
  void measure() {
    Folded folded = planner_.replays_.fold(drops());
    demand_ = relieved(std::move(folded.index.demand));
    std::ranges::fill(rebuilt_, 0);
    auto hole = folded.trace.holes.begin();
    for (int id = 0; id < std::ssize(all_); ++id) {
      if (back_[id] == kKept) continue;
      back_[id] = (hole++)->to;
      rebuilt_[back_[id]] += size(id);
    }
  }

  // Wherever there is too much, drops the cheapest of the gaps that are open there.
  bool sweep() {
    using Ranked = std::pair<double, int>;
    std::priority_queue<Ranked, std::vector<Ranked>, std::greater<>> open;
    change_.assign(demand_.size() + 1, 0);
    Bytes difference = 0;
    bool added = false;
    int next = 0;
    for (OpIndex op = 0; op < std::ssize(demand_); ++op) {
      for (; next < std::ssize(all_) && all_[next].from == op; ++next) {
        if (back_[next] == kKept && !is_reserved(next)) open.emplace(rank(next), next);
      }
      difference += change_[op];
      for (; demand_[op] + difference > target_ && !open.empty(); open.pop()) {
        if (!try_add(open.top().second, op)) continue;
        difference -= size(open.top().second);
        added = true;
      }
    }
    return added;
  }

  bool try_add(int id, OpIndex op) {
    const Candidate& candidate = all_[id];
    if (style_.only_saved && !(candidate.ends_in_use && candidate.from <= planner_.peak_ &&
                               planner_.peak_ < candidate.to)) {
      return false;
    }
    OpIndex back = candidate.to;
    for (const int other : planner_.dependents_[candidate.slot]) {
      if (back_[other] >= candidate.from && rebuilds(other)) back = std::min(back, back_[other]);
    }
    if (back <= op) return false;
    pulled_.assign(1, id);
    if (back < planner_.trace_.slots[candidate.slot].end && !pull_inputs(back)) return false;
    for (const int pulled : pulled_) {
      change_[back] += size(pulled);
      rebuilt_[back] += size(pulled);
      if (pulled != id) {
        change_[back_[pulled]] -= size(pulled);
        rebuilt_[back_[pulled]] -= size(pulled);
      }
      back_[pulled] = back;
    }
    return true;
  }

  bool rebuilds(int id) const { return back_[id] < planner_.trace_.slots[all_[id].slot].end; }

  // Adds to `pulled_` the dropped inputs that would come back early. False if they are too many.
  bool pull_inputs(OpIndex back) {
    Bytes burst = rebuilt_[back];
    for (std::size_t next = 0; next < pulled_.size(); ++next) {
      burst += size(pulled_[next]);
      if (pulled_.size() > kMostPulled) return false;
      for (const SlotIndex input : all_[pulled_[next]].inputs) {
        const std::vector<int>& gaps = planner_.of_slot_[input];
        const auto gap =
            std::ranges::upper_bound(gaps, back, {}, [&](int id) { return all_[id].to; });
        if (gap != gaps.end() && all_[*gap].from <= back && back_[*gap] > back &&
            std::ranges::find(pulled_, *gap) == pulled_.end()) {
          pulled_.push_back(*gap);
        }
      }
    }
    return burst <= style_.burst || burst == size(pulled_.front());
  }

  // Later choices make some earlier ones needless. The costliest go first.
  bool prune() {
    std::vector<std::pair<Seconds, int>> chosen;
    for (int id = 0; id < std::ssize(all_); ++id) {
      if (back_[id] != kKept) chosen.emplace_back(all_[id].price, id);
    }
    std::ranges::sort(chosen, std::greater());
    Profile resident(demand_);
    bool pruned = false;
    for (const auto& [price, id] : chosen) {
      if (resident.max(all_[id].from, back_[id]) + size(id) > target_) continue;
      resident.add(all_[id].from, std::exchange(back_[id], kKept), size(id));
      pruned = true;
    }
    return pruned;
  }

  const DropPlanner& planner_;
  const std::vector<Candidate>& all_;
  const Bytes target_;
  const Style style_;
  const LinkReservation& booking_;
  std::vector<Bytes> demand_;
  std::vector<OpIndex> back_;   // for each candidate, where it is rebuilt, or kKept
  std::vector<Bytes> rebuilt_;  // at each position
  std::vector<int> over_;       // how many operators before each position need more than the target
  std::vector<Bytes> change_;   // in demand, from each position on, during a sweep
  std::vector<int> pulled_;
};

std::vector<Drop> DropPlanner::choose(Bytes target, const Style& style,
                                      const LinkReservation& reservation) const {
  return Draft(*this, target, style, reservation).make();
}

}  // namespace ebbtide
