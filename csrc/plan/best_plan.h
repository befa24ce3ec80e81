#pragma once

#include "plan/simulator.h"

namespace ebbtide {

// The best of the plans offered: the one that is least over the limit, and then the fastest.
class BestPlan {
 public:
  using Score = std::pair<Bytes, Seconds>;

  explicit BestPlan(const Limits& limits) : limits_(limits) {}

  // `step` has the plan's drops folded in. Returns whether it is the new best.
  bool offer(Plan plan, const Folded& step) {
    const Score offered = score(plan, step);
    return offer(std::move(plan), offered);
  }

  bool offer(Plan plan, Score offered) {
    if (offered >= score_) return false;
    score_ = offered;
    plan_ = std::move(plan);
    return true;
  }

  Score score(const Plan& plan, const Folded& step) const {
    // A link has bad moments, so of two plans that are as fast, the one with time to spare wins.
    constexpr double kChanceOfBadSpeed = 0.25;
    const Prediction outcome = simulate(step, plan.swaps, limits_);
    Seconds seconds = outcome.seconds;
    if (!plan.swaps.empty()) {
      Limits bad = limits_;
      bad.machine = bad.machine.slowed();
      seconds += kChanceOfBadSpeed * (simulate(step, plan.swaps, bad).seconds - seconds);
    }
    return {std::max(outcome.peak, limits_.memory), seconds};
  }

  const Plan& plan() const { return plan_; }
  Score score() const { return score_; }
  bool fits() const { return score_.first <= limits_.memory; }

 private:
  const Limits& limits_;
  Plan plan_;
  Score score_{kUnlimited, 0};
};

}  // namespace ebbtide
