// Drops are priced by the byte, but the price of a swap depends on how full the link is. So the
// search is over how far drops bring the demand down. Swaps do the rest, and the simulator judges.
// On a steady link, a second search reserves the swaps first and lets drops do the rest.
#include "plan/planner.h"

#include <array>

#include "plan/drops.h"
#include "plan/improver.h"
#include "plan/reservation_search.h"
#include "plan/swaps.h"

namespace ebbtide {
namespace {

constexpr std::array kSlackShares = {0.0, 1.0 / 64, 1.0 / 32, 1.0 / 16, 1.0 / 8, 1.0 / 4, 3.0 / 8};
constexpr std::array kSparedBelow = {Bytes{0}, 2 * kMiB};
constexpr std::array kBurstShares = {1.0 / 32, 1.0 / 12, 1.0 / 6, 1.0 / 3, 2.0 / 3};
constexpr std::array kBurstsOfSaved = {1.0 / 3, 2.0 / 3, 1.0, 1.5};
constexpr std::array kBurstsOfLayers = {1.0 / 6, 1.0 / 3, 2.0 / 3};
constexpr std::array kPatiences = {0.05, 0.5, 1.0};
constexpr double kLongStall = 0.02;  // of the step
constexpr int kCoarseSteps = 4;
constexpr int kHalvings = 3;

Bytes share_of(Bytes size, double share) {
  return static_cast<Bytes>(share * static_cast<double>(size));
}

class Search {
 public:
  Search(const Trace& trace, const TraceIndex& index, const Limits& limits,
         const std::stop_token& stop)
      : limits_(limits),
        stop_(stop),
        peak_(index.peak()),
        replays_(trace, limits.machine),
        best_(limits) {
    if (limits.recompute) drops_.emplace(trace, index, replays_);
    settings_.drops = {.burst = limits.memory / 4, .patience = 0.2};
    settings_.swaps.slack = limits.memory / 16;
  }

  bool fits() const { return best_.fits(); }

  Plan run(Effort effort, const std::vector<Drop>& hint) {
    if (effort == Effort::kSketch) return sketch(hint);
    if (limits_.disk > 0) {
      try_drops(settings_);
      vary_swaps();
    }
    if (peak_ <= limits_.memory) return best_.plan();
    if (drops_) {
      vary_share();
      vary_drops();
      if (limits_.disk > 0 && settings_.dropped_share > 0) vary_swaps();
    }
    reserve_the_link(effort);
    recompute_whole_layers();
    const std::vector<Drop> options = drops_ ? drops_->options() : std::vector<Drop>();
    improve(best_, replays_, options, settings_.swaps, limits_, stop_);
    spare_the_disk();
    return best_.most_sparing();
  }

 private:
  struct Settings {
    double dropped_share = 0;  // of the excess over the limit
    DropPlanner::Style drops;
    SwapStyle swaps;
  };

  Plan sketch(const std::vector<Drop>& hint) {
    if (limits_.disk > 0 && !hint.empty()) {
      Plan plan{.drops = hint};
      const Folded step = replays_.fold(hint);
      plan.swaps = reserve_swaps(step, limits_);
      const BestPlan::Score score = best_.score(plan, step);
      best_.offer(std::move(plan), score);
    }
    if (limits_.disk > 0) try_drops({0, settings_.drops, {}});
    if (limits_.disk > 0 && drops_ && limits_.machine.steady())
      try_drops({0.25, settings_.drops, {}});
    if (drops_) try_drops({1, settings_.drops, {}});
    reserve_the_link(Effort::kSketch);
    if (drops_ && !best_.fits() && limits_.machine.steady()) vary_drops();
    if (limits_.machine.steady()) recompute_whole_layers();
    return best_.most_sparing();
  }

  void reserve_the_link(Effort effort) {
    if (limits_.disk == 0 || !limits_.machine.steady()) return;
    search_reservations(best_, replays_, drops_ ? &*drops_ : nullptr, settings_.drops, limits_,
                        stop_, effort);
  }

  // On a slow link, even the last few swaps cost more than doing what checkpointing does.
  void recompute_whole_layers() {
    if (!drops_ || !best_.fits()) return;
    const Prediction outcome =
        simulate(replays_.fold(best_.plan().drops), best_.plan().swaps, limits_);
    if (outcome.stall < kLongStall * outcome.seconds) return;
    for (const double burst : kBurstsOfLayers) {
      try_drops({1, {share_of(limits_.memory, burst), settings_.drops.patience, true}, {}});
    }
  }

  void vary_share() {
    Settings next = settings_;
    for (int step = limits_.disk > 0 ? 1 : kCoarseSteps; step <= kCoarseSteps; ++step) {
      next.dropped_share = static_cast<double>(step) / kCoarseSteps;
      try_drops(next);
    }
    double stride = 1.0 / kCoarseSteps;
    for (int round = 0; limits_.disk > 0 && round < kHalvings; ++round) {
      stride /= 2;
      const double centre = settings_.dropped_share;
      for (const double share : {centre - stride, centre + stride}) {
        next.dropped_share = share;
        if (share > 0 && share < 1) try_drops(next);
      }
    }
  }

  // Finds how much more can be recomputed, in place of written, at a price that is allowed.
  void spare_the_disk() {
    if (!drops_ || !best_.fits() || best_.score().written == 0) return;
    Settings next = settings_;
    double affordable = next.dropped_share;
    double too_slow = 1;
    for (int round = 0; round <= kHalvings && affordable < 1; ++round) {
      next.dropped_share = round == 0 ? 1 : (affordable + too_slow) / 2;
      (best_.is_affordable(try_drops(next)) ? affordable : too_slow) = next.dropped_share;
    }
  }

  void vary_drops() {
    if (settings_.dropped_share == 0 && best_.fits()) return;
    const double share = best_.fits() ? settings_.dropped_share : 1;
    for (const double burst : kBurstShares) {
      try_drops(
          {share, {share_of(limits_.memory, burst), settings_.drops.patience}, settings_.swaps});
    }
    for (const double patience : kPatiences) {
      try_drops({share, {settings_.drops.burst, patience}, settings_.swaps});
    }
    // Where even one layer's activations do not fit, the nearest plan leaves the rest to rescues.
    for (const double burst : kBurstsOfSaved) {
      if (best_.fits()) break;
      try_drops(
          {1, {share_of(limits_.memory, burst), settings_.drops.patience, true}, settings_.swaps});
    }
  }

  void vary_swaps() {
    const std::vector<Drop> drops = best_.plan().drops;
    const Folded step = replays_.fold(drops);
    const std::vector<Gap> gaps = find_gaps(step.trace, step.index);
    Settings next = settings_;
    for (const double share : kSlackShares) {
      next.swaps.slack = share_of(limits_.memory, share);
      try_swaps(next, drops, step, gaps);
    }
    next = settings_;
    for (const Bytes size : kSparedBelow) {
      next.swaps.spared_below = size;
      if (size != settings_.swaps.spared_below) try_swaps(next, drops, step, gaps);
    }
  }

  BestPlan::Score try_drops(const Settings& settings) {
    if (stop_.stop_requested()) return {};
    const Bytes target = peak_ - share_of(peak_ - limits_.memory, settings.dropped_share);
    std::vector<Drop> drops;
    if (drops_ && settings.dropped_share > 0) drops = drops_->choose(target, settings.drops);
    const Folded step = replays_.fold(drops);
    const bool swap = has_swaps(step, limits_);
    const std::vector<Gap> gaps = swap ? find_gaps(step.trace, step.index) : std::vector<Gap>();
    const BestPlan::Score score = try_swaps(settings, drops, step, gaps);
    if (!swap || settings.swaps.slack == 0) return score;
    // On a link that is full, slack only adds to the queue.
    return std::min(score,
                    try_swaps({settings.dropped_share, settings.drops, {}}, drops, step, gaps));
  }

  BestPlan::Score try_swaps(const Settings& settings, const std::vector<Drop>& drops,
                            const Folded& step, const std::vector<Gap>& gaps) {
    if (stop_.stop_requested()) return {};
    Plan plan{.drops = drops};
    if (!gaps.empty()) {
      plan.swaps = choose_swaps(step.trace, step.index, gaps, limits_, settings.swaps);
    }
    const BestPlan::Score score = best_.score(plan, step);
    if (best_.offer(std::move(plan), score)) settings_ = settings;
    return score;
  }

  const Limits& limits_;
  const std::stop_token& stop_;
  const Bytes peak_;
  const Replays replays_;
  std::optional<DropPlanner> drops_;
  Settings settings_;  // of the best plan
  BestPlan best_;
};

}  // namespace

Plan make_plan(const Trace& trace, const Limits& limits, const std::stop_token& stop, Effort effort,
               const std::vector<Drop>& hint) {
  const TraceIndex index(trace);
  if (trace.ops.empty() || (index.peak() <= limits.memory && trace.count(SavePolicy::kSwap) == 0)) {
    return {};
  }
  // What the program keeps is moved only if no plan fits without that.
  if (trace.count(SavePolicy::kKeep) > 0) {
    Trace bound = trace;
    for (Slot& slot : bound.slots)
      slot.plannable = slot.plannable && slot.policy != SavePolicy::kKeep;
    Search search(bound, index, limits, stop);
    if (Plan plan = search.run(effort, hint); search.fits()) return plan;
  }
  return Search(trace, index, limits, stop).run(effort, hint);
}

}  // namespace ebbtide
