#pragma once

#include "plan/simulator.h"

namespace ebbtide {

// The best of the plans offered: the one that is least over the limit, and then the fastest.
class BestPlan {
 public:
  struct Score {
    Bytes peak = kUnlimited;  // or the limit, if that is more
    Seconds seconds = 0;
    Bytes written = 0;  // to disk

    bool operator<(const Score& other) const {
      return std::pair(peak, seconds) < std::pair(other.peak, other.seconds);
    }
  };
  // A plan may be slower by this share if it then writes less to disk.
  static constexpr double kTimeForDisk = 0.02;

  explicit BestPlan(const Limits& limits) : limits_(limits) {}

  // Returns whether it is the new best.
  bool offer(Plan plan, Score offered) {
    note_if_sparing(plan, offered);
    if (!(offered < score_)) return false;
    score_ = offered;
    plan_ = std::move(plan);
    return true;
  }

  // `step` has the plan's drops folded in.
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
    const bool on_host = limits_.host < kUnlimited || limits_.machine.steady();
    return {std::max(outcome.peak, limits_.memory), seconds,
            on_host ? outcome.disk_written : outcome.written};
  }

  const Plan& plan() const { return plan_; }
  Score score() const { return score_; }
  bool fits() const { return score_.peak <= limits_.memory; }
  bool is_affordable(const Score& score) const {
    return score.peak <= limits_.memory && score.seconds <= (1 + kTimeForDisk) * score_.seconds;
  }
  // Of the plans that are nearly as fast as the best, the one that writes least to disk.
  const Plan& most_sparing() const {
    const auto found = std::ranges::find_if(
        sparing_, [&](const auto& entry) { return is_affordable(entry.first); });
    return found != sparing_.end() ? found->second : plan_;
  }

 private:
  void note_if_sparing(const Plan& plan, const Score& offered) {
    const auto beats = [](const Score& one, const Score& other) {
      return one.written <= other.written && one.seconds <= other.seconds;
    };
    if (offered.peak > limits_.memory || std::ranges::any_of(sparing_, [&](const auto& entry) {
          return beats(entry.first, offered);
        })) {
      return;
    }
    std::erase_if(sparing_, [&](const auto& entry) { return beats(offered, entry.first); });
    const auto place = std::ranges::upper_bound(
        sparing_, offered.written, {}, [](const auto& entry) { return entry.first.written; });
    sparing_.emplace(place, offered, plan);
  }

  const Limits& limits_;
  Plan plan_;
  Score score_;
  // The plans that fit and that no other beats in both time and writes, by their writes.
  std::vector<std::pair<Score, Plan>> sparing_;
};

}  // namespace ebbtide
