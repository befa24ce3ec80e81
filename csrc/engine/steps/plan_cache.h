#pragma once

#include <list>
#include <stop_token>

#include "engine/steps/compiled_plan.h"
#include "os/work_queue.h"
#include "trace/scaling.h"

namespace ebbtide {

enum class Planning {
  kInBackground,
  kAtOnce,     // a step waits for its plan, so that tests do not depend on timing
  kByProgram,  // plans come from `set_plan`
};

// A plan that another thread may still be making.
class FuturePlan {
 public:
  FuturePlan(WorkQueue& planner, Trace trace, const Limits& limits);
  explicit FuturePlan(std::shared_ptr<const CompiledPlan> compiled);
  FuturePlan(const FuturePlan&) = delete;
  FuturePlan& operator=(const FuturePlan&) = delete;
  ~FuturePlan();

  // Null if it is not ready within `patience`.
  std::shared_ptr<const CompiledPlan> get(Seconds patience = 0) const;
  void wait() { made_->wait(); }
  bool pending() const { return made_ && !made_->done(); }

 private:
  std::shared_ptr<std::shared_ptr<const CompiledPlan>> compiled_;
  std::stop_source stop_;
  CompletionPtr made_;
};

// A kind of step: one sequence of operators, at any size.
struct KnownStep {
  explicit KnownStep(Trace recorded) : trace(std::move(recorded)), index(trace), scaling(trace) {}

  const Trace trace;
  const TraceIndex index;
  Scaling scaling;
  Limits limits;
  // By notch of scale; the most recently used first.
  std::list<std::pair<int, std::shared_ptr<FuturePlan>>> plans;
  int sightings = 1;
  Hash successor = 0;
};

// The last few kinds of step, and a bounded set of plans for each. Not thread-safe.
class PlanCache {
 public:
  // Plans are made for scales this far apart.
  static constexpr double kNotch = 0.04;

  explicit PlanCache(Planning planning) : planning_(planning) {}

  // Takes a finished step. `followed` is the plan that it ended on, if it had one for its kind.
  // It may destroy any KnownStep.
  void learn(Trace trace, const Limits& limits, const CompiledPlan* followed);
  // Null if there is none, and it may not make one.
  std::shared_ptr<FuturePlan> compiled(KnownStep& known, int notch);

  // Ignores a plan for a step that it has forgotten since. Throws PlanError.
  void set_plan(Hash structure, Plan plan);

  std::list<KnownStep>& steps() { return steps_; }  // most recently seen first
  bool empty() const { return steps_.empty(); }
  KnownStep* find(Hash structure);
  std::int64_t plans_built() const { return plans_built_; }

 private:
  const Planning planning_;
  std::int64_t plans_built_ = 0;
  WorkQueue planner_{"ebbtide-plan"};
  std::list<KnownStep> steps_;  // dies first, which stops the planner
};

}  // namespace ebbtide
