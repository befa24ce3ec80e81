#include "plan/improver.h"

#include <cmath>
#include <random>

namespace ebbtide {
namespace {

constexpr std::size_t kMostOptions = 96;
constexpr int kWork = 60'000;  // operators simulated

// Simulated annealing over which gaps are dropped and which may not be swapped.
class Improver {
 public:
  Improver(BestPlan& best, const Replays& replays, const std::vector<Drop>& options,
           const SwapStyle& style, const Limits& limits)
      : best_(best), replays_(replays), options_(options), style_(style), limits_(limits) {}

  void run(const std::stop_token& stop) {
    const Folded plain = replays_.fold({});
    const int rounds = kWork / plain.trace.size();
    std::vector<SlotIndex> slots;
    if (limits_.disk > 0) {
      for (const Gap& gap : find_gaps(plain.trace, plain.index)) slots.push_back(gap.slot);
    }
    if (slots.size() > 2 * kMostOptions || options_.size() + slots.size() == 0) return;

    Choice current{.spared = std::vector<bool>(plain.trace.slots.size()), .slack = style_.slack};
    for (const Drop& option : options_) {
      current.dropped.push_back(std::ranges::any_of(best_.plan().drops, [&](const Drop& drop) {
        return drop.slot == option.slot && drop.at == option.at;
      }));
    }
    double cost = evaluate(current);
    for (int round = 0; round < rounds && !stop.stop_requested(); ++round) {
      Choice next = current;
      for (int change = pick(3); change >= 0; --change) {
        const std::size_t i = pick(options_.size() + slots.size() + 1);
        if (i < options_.size()) {
          next.dropped[i].flip();
        } else if (i < options_.size() + slots.size()) {
          next.spared[slots[i - options_.size()]].flip();
        } else {
          next.slack = limits_.memory * pick(4) / 12;
        }
      }
      const double temperature = 0.02 * (1 - static_cast<double>(round) / rounds);
      const double luck = -std::log((pick(1000) + 1) / 1001.0);
      if (const double offered = evaluate(next); offered <= cost * (1 + temperature * luck)) {
        current = std::move(next);
        cost = offered;
      }
    }
  }

 private:
  struct Choice {
    std::vector<bool> dropped{};  // for each option
    std::vector<bool> spared{};   // for each slot
    Bytes slack = 0;
  };

  int pick(std::size_t count) { return static_cast<int>(random_() % count); }

  // A plan over the limit is a way station, so it gets a price and not a ban.
  double evaluate(const Choice& choice) {
    Plan plan;
    for (std::size_t i = 0; i < options_.size(); ++i) {
      if (choice.dropped[i]) plan.drops.push_back(options_[i]);
    }
    const Folded step = replays_.fold(plan.drops);
    if (has_swaps(step, limits_)) {
      plan.swaps =
          choose_swaps(step.trace, step.index, find_gaps(step.trace, step.index, choice.spared),
                       limits_, {.slack = choice.slack});
    }
    const BestPlan::Score score = best_.score(plan, step);
    best_.offer(std::move(plan), score);
    const double over = static_cast<double>(score.peak - limits_.memory) /
                        static_cast<double>(std::max<Bytes>(std::abs(limits_.memory), 1));
    return score.seconds * (over > 0 ? 1.03 + 2 * over : 1);
  }

  BestPlan& best_;
  const Replays& replays_;
  const std::vector<Drop>& options_;
  const SwapStyle style_;
  const Limits& limits_;
  std::mt19937 random_{1};  // NOLINT(cert-msc*): the same trace must give the same plan
};

}  // namespace

void improve(BestPlan& best, const Replays& replays, const std::vector<Drop>& options,
             const SwapStyle& style, const Limits& limits, const std::stop_token& stop) {
  if (options.size() <= kMostOptions) Improver(best, replays, options, style, limits).run(stop);
}

}  // namespace ebbtide
