#include "engine/steps/plan_cache.h"

#include <array>

#include "plan/budget_model.h"
#include "plan/check.h"
#include "trace/setup.h"

namespace ebbtide {
namespace {

// And as many inferred ones, since the steps of a generation may be of many kinds.
constexpr std::ptrdiff_t kMostKnownSteps = 8;
// This bounds the memory that long traces take. The newest step always stays.
constexpr OpIndex kMostKnownOps = 100'000;
constexpr Bytes kTypicalSize = 8 * kMiB;

bool same_policies(const Trace& one, const Trace& other) {
  return std::ranges::all_of(
      std::array{SavePolicy::kPreferKeep, SavePolicy::kSwap, SavePolicy::kKeep},
      [&](SavePolicy policy) { return one.count(policy) == other.count(policy); });
}

// A disk's speed and the limit in RAM vary by much from step to step.
bool similar_limits(const Limits& then, const Limits& now, bool writes_to_disk) {
  const auto similar = [&](double Machine::*field, double ratio) {
    return then.machine.*field < ratio * now.machine.*field &&
           now.machine.*field < ratio * then.machine.*field;
  };
  const bool steady = now.machine.steady();
  const double link = steady ? 1.1 : 2;
  const Seconds cost_then = then.machine.cost(kTypicalSize);
  const Seconds cost_now = now.machine.cost(kTypicalSize);
  return then.memory - drift(now.memory) <= now.memory &&
         now.memory <= then.memory + (steady ? 2 : 8) * drift(now.memory) &&
         then.has_disk_behind_host() == now.has_disk_behind_host() &&
         similar(&Machine::write_speed, link) && similar(&Machine::read_speed, link) &&
         (!writes_to_disk ||
          (similar(&Machine::disk_write_speed, 2) && similar(&Machine::disk_read_speed, 2))) &&
         cost_then < 2 * cost_now && cost_now < 2 * cost_then;
}

// Whether it leaves more behind than it started with.
bool grows(const Trace& trace, Bytes limit) {
  Bytes growth = 0;
  for (const Slot& slot : trace.slots) {
    if (slot.carried() != slot.survives()) growth += slot.survives() ? slot.size() : -slot.size();
  }
  return growth > drift(limit);
}

}  // namespace

void PlanCache::learn(Trace trace, const Limits& limits, const CompiledPlan* followed,
                      bool inferred) {
  const Hash recorded = trace.structure();
  const bool first = inferred ? steps_.empty() : last_trained() == nullptr;
  if (first && planning_ != Planning::kByProgram) trace = without_setup(std::move(trace));
  // A guess that has proved wrong would only keep the planner busy.
  if (guessed_ && steps_.front().trace.structure() != recorded) steps_.front().plans.clear();
  guessed_ = trace.structure() != recorded;
  if (!steps_.empty()) steps_.front().successor = trace.structure();
  const auto same = std::ranges::find(
      steps_, trace.structure(), [](const KnownStep& known) { return known.trace.structure(); });
  if (same != steps_.end() && same->inferred == inferred &&
      update(*same, trace, limits, followed)) {
    steps_.splice(steps_.begin(), steps_, same);
  } else {
    add(std::move(trace), limits, same, inferred);
  }
}

bool PlanCache::update(KnownStep& known, const Trace& trace, const Limits& limits,
                       const CompiledPlan* followed) {
  const bool own_plans = plans_itself(known);
  // The program's planner is asked about the step that has just ended.
  if (!own_plans && !known.plans.only_plan()) return false;
  const bool surprised = known.scaling.learn(known.trace, trace);
  const double scale = own_plans ? known.scaling.scale_of(known.trace, trace) : 0;
  known.smallest = std::min(known.smallest, scale);
  known.largest = std::max(known.largest, scale);
  // A plan that takes longer to make than a step does must still get its chance.
  if (followed == nullptr && known.plans.has_no_plan_yet()) return true;
  if (!same_policies(known.trace, trace)) return false;

  const Bytes peak = TraceIndex(trace).peak();
  if (!surprised && followed != nullptr && followed->plan.empty() &&
      std::max(peak, followed->roomy_peak) <= limits.memory) {
    return true;
  }
  const Bytes expected =
      scale == 0 ? known.index.peak() : TraceIndex(known.scaling.apply(known.trace, scale)).peak();
  const Bytes tolerated = drift(limits.memory) / 2 + peak / (scale == 0 ? 100 : 30);
  if (known.provisional || peak > expected + tolerated || peak < expected / 10 * 9) return false;

  const bool writes_to_disk = followed != nullptr && followed->prediction.disk_written > 0;
  if (surprised || !similar_limits(known.plans.limits(), limits, writes_to_disk) ||
      (limits.pinned >= known.plans.host_awaited() && known.plans.host_awaited() < kUnlimited)) {
    if (!own_plans) return false;
    known.plans.restart(known.scaling, limits);
  }
  plan_ahead(known);
  return true;
}

void PlanCache::add(Trace trace, const Limits& limits, std::list<KnownStep>::iterator outdated,
                    bool inferred) {
  // A loop's first pass starts with state that another kind of step has made.
  const bool warm = !inferred && last_trained() != nullptr && limits.machine.steady() &&
                    !grows(trace, limits.memory);
  KnownStep& known =
      steps_.emplace_front(std::make_shared<const Trace>(std::move(trace)), planners_);
  known.inferred = inferred;
  known.provisional = outdated == steps_.end() && !warm;
  if (outdated != steps_.end()) {
    const double scale = outdated->scaling.scale_of(outdated->trace, known.trace);
    known.smallest = std::min(outdated->smallest - scale, 0.0);
    known.largest = std::max(outdated->largest - scale, 0.0);
    known.successor = outdated->successor;
    known.scaling.inherit(known.trace, outdated->scaling, outdated->trace);
    steps_.erase(outdated);
  }
  known.plans.restart(known.scaling, limits);

  forget_oldest();
  plan_ahead(known);
}

void PlanCache::forget_oldest() {
  const auto forget = [&](bool inferred) {
    const auto newest = std::prev(steps_.rend());
    const auto oldest = std::ranges::find(steps_.rbegin(), newest, inferred, &KnownStep::inferred);
    if (oldest == newest) return false;
    steps_.erase(std::next(oldest).base());
    return true;
  };
  const auto operators = [&] {
    OpIndex count = 0;
    for (const KnownStep& step : steps_) count += step.trace.size();
    return count;
  };
  const bool inferred = steps_.front().inferred;
  if (std::ranges::count(steps_, inferred, &KnownStep::inferred) > kMostKnownSteps)
    forget(inferred);
  while (operators() > kMostKnownOps && (forget(true) || forget(false))) continue;
}

void PlanCache::plan_ahead(KnownStep& known) {
  if (!plans_itself(known)) return;
  compiled(known, 0);
  known.plans.plan_ahead(PlanLadder::notch_for(known.smallest),
                         PlanLadder::notch_for(known.largest));
}

std::shared_ptr<FuturePlan> PlanCache::compiled(KnownStep& known, int notch) {
  // A user's plan is followed at any size, until the step's end asks for another.
  if (!plans_itself(known)) return known.plans.only_plan();
  return known.plans.plan_for(notch, planning_ == Planning::kAtOnce);
}

void PlanCache::set_plan(Hash structure, Plan plan) {
  KnownStep* known = find(structure);
  if (known == nullptr) return;
  const Limits& limits = known->plans.limits();
  known->plans.set_only_plan(std::make_shared<CompiledPlan>(
      known->trace, checked(std::move(plan), known->trace, limits), limits));
}

void PlanCache::add_memory(Bytes size) {
  for (KnownStep& known : steps_) {
    Limits limits = known.plans.limits();
    limits.memory += size;
    known.plans.clear();
    known.plans.restart(known.scaling, limits);
  }
}

KnownStep* PlanCache::last_trained() {
  const auto found = std::ranges::find(steps_, false, &KnownStep::inferred);
  return found != steps_.end() ? &*found : nullptr;
}

KnownStep* PlanCache::find(Hash structure) {
  for (KnownStep& known : steps_) {
    if (known.trace.structure() == structure) return &known;
  }
  return nullptr;
}

}  // namespace ebbtide
