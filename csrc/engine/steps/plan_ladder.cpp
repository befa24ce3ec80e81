#include "engine/steps/plan_ladder.h"

#include <algorithm>
#include <cmath>

#include "plan/budget_model.h"

namespace ebbtide {
namespace {

constexpr double kNotch = 0.06;
// A size that is larger by less than this is taken to be the same.
constexpr double kSameScale = 0.005;
constexpr double kFarthestScale = 8;
constexpr int kFarthestStandIn = 2;
// These bound the memory that the plans take, at under 1 KiB an operator.
constexpr Bytes kLeastPlannedOps = 24'000;
constexpr Bytes kLimitPerPlannedOp = 32 * kKiB;
constexpr Bytes kMostRungs = 48;

}  // namespace

int PlanLadder::notch_for(double scale) {
  return static_cast<int>(
      std::ceil((std::clamp(scale, -kFarthestScale, kFarthestScale) - kSameScale) / kNotch));
}

double PlanLadder::scale_of(int notch) { return notch * kNotch; }

std::size_t PlanLadder::most_rungs() const {
  const Bytes ops = std::max(kLeastPlannedOps, limits_.memory / kLimitPerPlannedOp);
  return std::clamp<Bytes>(ops / trace_->size(), 2, kMostRungs);
}

void PlanLadder::restart(const Scaling& scaling, const Limits& limits) {
  scaling_ = std::make_shared<const Scaling>(scaling);
  limits_ = limits;
  for (auto& [notch, rung] : rungs_) {
    if (rung.current && rung.current->get()) rung.earlier = rung.current;
    rung.current.reset();
  }
}

std::shared_ptr<FuturePlan> PlanLadder::make(int notch, Effort effort) const {
  const auto scaled = [trace = trace_, scaling = scaling_, notch] {
    return scaling->apply(*trace, scale_of(notch));
  };
  if (effort == Effort::kFull)
    return std::make_shared<FuturePlan>(planners_.full, scaled, limits_, effort);
  return std::make_shared<FuturePlan>(planners_.sketches, scaled, limits_, effort,
                                      nearest_drops(notch));
}

std::vector<Drop> PlanLadder::nearest_drops(int notch) const {
  std::shared_ptr<const CompiledPlan> nearest;
  int distance = std::numeric_limits<int>::max();
  for (const auto& [other, rung] : rungs_) {
    for (const std::shared_ptr<FuturePlan>& plan : {rung.current, rung.earlier}) {
      std::shared_ptr<const CompiledPlan> ready = plan ? plan->get() : nullptr;
      if (!ready || ready->interim || std::abs(other - notch) >= distance) continue;
      nearest = std::move(ready);
      distance = std::abs(other - notch);
    }
  }
  return nearest ? nearest->plan.drops : std::vector<Drop>();
}

void PlanLadder::start(int notch) {
  std::shared_ptr<FuturePlan>& plan = rungs_[notch].current;
  if (plan) return;
  plan = make(notch, Effort::kFull);
  ++planners_.built;
}

std::shared_ptr<FuturePlan> PlanLadder::plan_for(int notch, bool exact) {
  // A full ladder serves a new size with its next larger plan. Only the largest sizes replace any.
  if (!rungs_.contains(notch) && rungs_.size() >= most_rungs()) {
    const auto larger = rungs_.upper_bound(notch);
    larger != rungs_.end() ? void(notch = larger->first) : void(rungs_.erase(rungs_.begin()));
  }
  start(notch);
  Rung& rung = rungs_[notch];
  rung.current->hurry(planners_.full);
  if (exact) rung.current->wait();
  if (rung.current->get()) {
    rung.earlier.reset();
    return rung.current;
  }
  if (std::shared_ptr<FuturePlan> other = stand_in(notch)) return other;
  if (!limits_.machine.steady()) return rung.current;
  if (!rung.earlier || !rung.earlier->pending()) rung.earlier = make(notch, Effort::kSketch);
  return rung.earlier;
}

std::shared_ptr<FuturePlan> PlanLadder::stand_in(int notch) const {
  for (const auto which : {&Rung::current, &Rung::earlier}) {
    for (auto rung = rungs_.lower_bound(notch);
         rung != rungs_.upper_bound(notch + kFarthestStandIn); ++rung) {
      const std::shared_ptr<FuturePlan>& plan = rung->second.*which;
      const std::shared_ptr<const CompiledPlan> ready = plan ? plan->get() : nullptr;
      if (ready && ready->prediction.peak <= limits_.memory) return plan;
    }
  }
  return nullptr;
}

// Those that can stand in for the most others come first.
void PlanLadder::plan_ahead(int lowest, int highest) {
  for (const int stride : {kFarthestStandIn + 1, 1}) {
    for (int notch = highest; notch >= lowest; notch -= stride) {
      if (rungs_.contains(notch) || rungs_.size() < most_rungs()) {
        start(notch);
      }
    }
  }
}

void PlanLadder::set_only_plan(std::shared_ptr<const CompiledPlan> plan) {
  rungs_[0] = {.current = std::make_shared<FuturePlan>(std::move(plan)), .earlier = nullptr};
  ++planners_.built;
}

std::shared_ptr<FuturePlan> PlanLadder::only_plan() const {
  return rungs_.empty() ? nullptr : rungs_.begin()->second.current;
}

bool PlanLadder::has_no_plan_yet() const {
  return !rungs_.empty() && std::ranges::all_of(rungs_, [](const auto& entry) {
    const Rung& rung = entry.second;
    return (!rung.earlier || rung.earlier->pending()) && rung.current && rung.current->pending();
  });
}

Bytes PlanLadder::host_awaited() const {
  Bytes wanted = 0;
  for (const auto& [notch, rung] : rungs_) {
    const std::shared_ptr<const CompiledPlan> ready = rung.current ? rung.current->get() : nullptr;
    if (ready && ready->interim) wanted = std::max(wanted, ready->host_wanted);
  }
  return wanted > 0 ? std::min(wanted, limits_.pinned + wanted / 5) : kUnlimited;
}

}  // namespace ebbtide
