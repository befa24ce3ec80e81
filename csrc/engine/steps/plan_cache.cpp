#include "engine/steps/plan_cache.h"

#include <array>

#include "plan/budget_model.h"
#include "plan/check.h"
#include "plan/planner.h"

namespace ebbtide {
namespace {

constexpr std::size_t kMostKnownSteps = 8;
// These bound the memory that long traces take. The newest step and its last plan always stay.
constexpr OpIndex kMostKnownOps = 100'000;
constexpr OpIndex kMostPlannedOps = 24'000;  // for each step
constexpr OpIndex kMostPlans = 16;

constexpr Bytes kTypicalSize = 8 * kMiB;

bool similar(double one, double other) { return one < 2 * other && other < 2 * one; }

bool same_policies(const Trace& one, const Trace& other) {
  return std::ranges::all_of(
      std::array{SavePolicy::kPreferKeep, SavePolicy::kSwap, SavePolicy::kKeep},
      [&](SavePolicy policy) { return one.count(policy) == other.count(policy); });
}

bool still_good(const KnownStep& known, const CompiledPlan& compiled, Bytes peak,
                const Limits& limits) {
  const Bytes limit = limits.memory;
  if (compiled.plan.empty() && std::max(peak, compiled.roomy_peak) <= limit) return true;
  const Machine& then = known.limits.machine;
  // The first sighting's times are those of cold code, and its storages may have been new.
  return known.sightings > 1 && known.limits.memory - drift(limit) <= limit &&
         limit <= known.limits.memory + 8 * drift(limit) &&
         peak <= compiled.roomy_peak + drift(limit) / 2 + peak / 100 &&
         peak >= compiled.roomy_peak / 10 * 9 &&
         similar(then.write_speed, limits.machine.write_speed) &&
         similar(then.read_speed, limits.machine.read_speed) &&
         (!limits.has_disk_behind_host() || compiled.prediction.disk_written == 0 ||
          (similar(then.disk_write_speed, limits.machine.disk_write_speed) &&
           similar(then.disk_read_speed, limits.machine.disk_read_speed))) &&
         similar(then.cost(kTypicalSize), limits.machine.cost(kTypicalSize));
}

}  // namespace

FuturePlan::FuturePlan(WorkQueue& planner, Trace trace, const Limits& limits)
    : compiled_(std::make_shared<std::shared_ptr<const CompiledPlan>>()),
      made_(planner.submit(
          [compiled = compiled_, stop = stop_.get_token(), trace = std::move(trace), limits] {
            *compiled =
                std::make_shared<CompiledPlan>(trace, make_plan(trace, limits, stop), limits);
          },
          WorkQueue::Urgency::kUrgent)) {}

FuturePlan::FuturePlan(std::shared_ptr<const CompiledPlan> compiled)
    : compiled_(std::make_shared<std::shared_ptr<const CompiledPlan>>(std::move(compiled))) {}

FuturePlan::~FuturePlan() {
  if (made_ && !made_->cancel()) stop_.request_stop();
}

std::shared_ptr<const CompiledPlan> FuturePlan::get(Seconds patience) const {
  if (patience > 0 && pending()) made_->wait_for(patience);
  return pending() ? nullptr : *compiled_;
}

void PlanCache::learn(Trace trace, const Limits& limits, const CompiledPlan* followed) {
  if (!steps_.empty()) steps_.front().successor = trace.structure();
  const auto same = std::ranges::find(
      steps_, trace.structure(), [](const KnownStep& known) { return known.trace.structure(); });
  if (same != steps_.end()) {
    const bool surprised = same->scaling.learn(same->trace, trace);
    if (!surprised && followed != nullptr && same_policies(same->trace, trace) &&
        still_good(*same, *followed, TraceIndex(trace).peak(), limits)) {
      steps_.splice(steps_.begin(), steps_, same);
      return;
    }
    // A plan that takes longer to make than a step does must still get its chance.
    if (followed == nullptr && !same->plans.empty() && same->plans.front().second->pending()) {
      steps_.splice(steps_.begin(), steps_, same);
      return;
    }
  }
  KnownStep& known = steps_.emplace_front(std::move(trace));
  known.limits = limits;
  if (same != steps_.end()) {
    known.sightings = same->sightings + 1;
    known.successor = same->successor;
    known.scaling.inherit(known.trace, same->scaling, same->trace);
    steps_.erase(same);
  }
  OpIndex ops = 0;
  for (const KnownStep& step : steps_) ops += step.trace.size();
  for (; steps_.size() > kMostKnownSteps || (steps_.size() > 1 && ops > kMostKnownOps);
       steps_.pop_back()) {
    ops -= steps_.back().trace.size();
  }
  compiled(known, 0);
}

std::shared_ptr<FuturePlan> PlanCache::compiled(KnownStep& known, int notch) {
  auto& plans = known.plans;
  // A user's plan is followed at any size, until the step's end asks for another.
  if (planning_ == Planning::kByProgram) return plans.empty() ? nullptr : plans.front().second;
  const auto found = std::ranges::find(plans, notch, [](const auto& entry) { return entry.first; });
  if (found != plans.end()) {
    plans.splice(plans.begin(), plans, found);
    return found->second;
  }
  Trace trace = known.scaling.apply(known.trace, notch * kNotch);
  Limits limits = known.limits;
  limits.memory = limit_to_plan_for(limits.memory, TraceIndex(trace).peak());
  plans.emplace_front(notch, std::make_shared<FuturePlan>(planner_, std::move(trace), limits));
  if (planning_ == Planning::kAtOnce) plans.front().second->wait();
  ++plans_built_;
  const OpIndex most = std::clamp(kMostPlannedOps / known.trace.size(), 2, kMostPlans);
  if (std::ssize(plans) > most) plans.pop_back();
  return plans.front().second;
}

void PlanCache::set_plan(Hash structure, Plan plan) {
  KnownStep* known = find(structure);
  if (known == nullptr) return;
  auto compiled = std::make_shared<CompiledPlan>(
      known->trace, checked(std::move(plan), known->trace, known->limits), known->limits);
  known->plans.assign(1, {0, std::make_shared<FuturePlan>(std::move(compiled))});
  ++plans_built_;
}

KnownStep* PlanCache::find(Hash structure) {
  for (KnownStep& known : steps_) {
    if (known.trace.structure() == structure) return &known;
  }
  return nullptr;
}

}  // namespace ebbtide
