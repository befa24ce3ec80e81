#include "plan/planner.h"

#include <algorithm>
#include <array>
#include <queue>

#include "plan/gaps.h"
#include "plan/profile.h"
#include "plan/simulator.h"

namespace ebbtide {
namespace {

// Transfers overlap with computing only if some room is left for bytes in flight. More room hides
// more and moves more, so these shares of the limit are each simulated.
constexpr std::array kSlackShares = {0.0, 1.0 / 64, 1.0 / 32, 1.0 / 16, 1.0 / 8, 1.0 / 4, 3.0 / 8};

// Disks and operators vary from step to step, so plans assume a slower link than was measured.
constexpr double kTrustedSpeed = 0.6;
constexpr Seconds kLoadMargin = 0.01;

// A hidden transfer still takes processor time and memory bandwidth, and wears the disk.
constexpr double kCostOfHiddenTransfer = 0.05;
// Each one, however small, also interrupts every core several times to change page tables. So
// plans that spare the storages under each of these sizes, where they can, are tried too.
constexpr Seconds kCostOfEachTransfer = 300e-6;
constexpr std::array kSparedBelow = {Bytes{0}, 2 * kMiB};

Machine cautious(Machine machine) {
  machine.write_speed *= kTrustedSpeed;
  machine.read_speed *= kTrustedSpeed;
  return machine;
}

Seconds expected_time(const Prediction& outcome, const Machine& machine) {
  const Seconds on_link =
      machine.write_time(outcome.swapped_out) + machine.read_time(outcome.swapped_in);
  return outcome.seconds + kCostOfHiddenTransfer * on_link +
         kCostOfEachTransfer * outcome.transfers;
}

OpIndex position_at(const TraceIndex& index, Seconds time) {
  const auto after = std::ranges::upper_bound(index.start, time) - index.start.begin();
  return static_cast<OpIndex>(std::max<std::ptrdiff_t>(after - 1, 0));
}

// One candidate plan: aims at `target`, and uses the rest of the limit for early loads.
class Draft {
 public:
  Draft(const Trace& trace, const TraceIndex& index, const std::vector<Gap>& gaps,
        const Machine& machine, Bytes limit, Bytes target)
      : trace_(trace),
        index_(index),
        gaps_(gaps),
        machine_(machine),
        limit_(limit),
        target_(target),
        resident_(index.demand),
        chosen_(gaps.size()) {}

  Plan make(Bytes spared_below) {
    if (spared_below > 0) {
      choose(target_, [&](const Gap& gap) { return can_hide(gap) && size(gap) >= spared_below; });
    }
    choose(target_, [&](const Gap& gap) { return can_hide(gap); });
    choose(limit_, [](const Gap&) { return true; });
    prune();
    return schedule();
  }

 private:
  Bytes size(const Gap& gap) const { return trace_.slots[gap.slot].size(); }

  Seconds length(const Gap& gap) const {
    const auto own = [&](const Gap& part) {
      return index_.start[part.to] - index_.start[part.from];
    };
    return own(gap) + (gap.twin >= 0 ? own(gaps_[gap.twin]) : 0);
  }

  bool can_hide(const Gap& gap) const {
    return length(gap) > machine_.write_time(size(gap)) + machine_.read_time(size(gap));
  }

  void set_chosen(int first, bool chosen) {
    for (const int id : {first, gaps_[first].twin}) {
      if (id < 0) continue;
      chosen_[id] = chosen;
      resident_.add(gaps_[id].from, gaps_[id].to, chosen ? -size(gaps_[id]) : size(gaps_[id]));
    }
  }

  // Belady's rule: wherever too much is resident, swap the gap whose next use is farthest.
  template <typename Filter>
  void choose(Bytes bound, Filter eligible) {
    std::priority_queue<std::pair<OpIndex, int>> open;  // of equals, the oldest
    int next = 0;
    for (OpIndex op = 0; op < trace_.size(); ++op) {
      for (; next < std::ssize(gaps_) && gaps_[next].from == op; ++next) {
        if (eligible(gaps_[next])) open.emplace(gaps_[next].horizon, -next);
      }
      Bytes excess = resident_.max(op, op + 1) - bound;
      for (; excess > 0 && !open.empty(); open.pop()) {
        const int id = -open.top().second;
        if (chosen_[id] || gaps_[id].to <= op) continue;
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
      const Bytes bound = can_hide(gap) ? target_ : limit_;
      const auto fits = [&](const Gap& part) {
        return resident_.max(part.from, part.to) + size(gap) <= bound;
      };
      if (fits(gap) && (gap.twin < 0 || fits(gaps_[gap.twin]))) set_chosen(id, false);
    }
  }

  Plan schedule() {
    Plan plan{.limit = limit_, .swaps = {}};
    for (int id = 0; id < std::ssize(gaps_); ++id) {
      if (!chosen_[id]) continue;
      const Gap& gap = gaps_[id];
      plan.swaps.push_back({.slot = gap.slot,
                            .out_at = gap.from,
                            .needed_at = gap.ends_in_use ? gap.to : kAfterStep});
    }
    std::ranges::stable_sort(plan.swaps, {}, &Swap::needed_at);
    const auto no_load = std::ranges::find(plan.swaps, kAfterStep, &Swap::needed_at);

    // Backwards: the latest start at which the link delivers this load and all that follow it.
    Seconds deadline = index_.start.back();
    for (auto swap = std::make_reverse_iterator(no_load); swap != plan.swaps.rend(); ++swap) {
      deadline = std::min(deadline, index_.start[swap->needed_at] - kLoadMargin) -
                 machine_.read_time(trace_.slots[swap->slot].size());
      swap->in_at = position_at(index_, deadline);
    }
    // Forwards: no sooner than there is room, and in order.
    OpIndex earliest = 0;
    for (auto swap = plan.swaps.begin(); swap != no_load; ++swap) {
      const Bytes size = trace_.slots[swap->slot].size();
      const OpIndex from = std::max({swap->in_at, swap->out_at, earliest});
      swap->in_at = resident_.last_above(from, swap->needed_at, limit_ - size) + 1;
      resident_.add(swap->in_at, swap->needed_at, size);
      earliest = swap->in_at;
    }
    std::erase_if(plan.swaps,
                  [](const Swap& swap) { return swap.in_at == swap.out_at && swap.out_at > 0; });
    return plan;
  }

  const Trace& trace_;
  const TraceIndex& index_;
  const std::vector<Gap>& gaps_;
  const Machine& machine_;
  const Bytes limit_;
  const Bytes target_;
  Profile resident_;
  std::vector<bool> chosen_;
  std::vector<int> order_;
};

}  // namespace

Plan plan_swaps(const Trace& trace, const TraceIndex& index, Bytes limit, const Machine& machine) {
  Plan best{.limit = limit, .swaps = {}};
  if (trace.ops.empty() || std::ranges::max(index.demand) <= limit) return best;

  const Machine assumed = cautious(machine);
  const std::vector<Gap> gaps = find_gaps(trace, index);
  std::pair<Bytes, Seconds> best_cost{std::numeric_limits<Bytes>::max(), 0};
  for (const Bytes spared_below : kSparedBelow) {
    for (const double share : kSlackShares) {
      const auto slack = static_cast<Bytes>(share * static_cast<double>(limit));
      Plan plan = Draft(trace, index, gaps, assumed, limit, limit - slack).make(spared_below);
      const Prediction outcome = simulate(trace, index, plan, assumed);
      const std::pair cost(std::max(outcome.peak, limit), expected_time(outcome, machine));
      if (cost >= best_cost) continue;
      best_cost = cost;
      best = std::move(plan);
    }
  }
  return best;
}

OpIndex load_position(const TraceIndex& index, OpIndex needed_at, Bytes size,
                      const Machine& machine) {
  // Twice the margin, since other loads may be in the way.
  return position_at(index,
                     index.start[needed_at] - 2 * kLoadMargin - cautious(machine).read_time(size));
}

}  // namespace ebbtide
