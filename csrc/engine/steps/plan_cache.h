#pragma once

#include <list>

#include "engine/steps/plan_ladder.h"

namespace ebbtide {

enum class Planning {
  kInBackground,
  kAtOnce,     // a step waits for its plan, so that tests do not depend on timing
  kByProgram,  // plans come from `set_plan`
};

// A kind of step: one sequence of operators, at any size.
struct KnownStep {
  KnownStep(const std::shared_ptr<const Trace>& recorded, Planners& planners)
      : trace(*recorded), index(trace), scaling(trace), plans(planners, recorded) {}

  const Trace& trace;  // which `plans` keeps alive
  const TraceIndex index;
  Scaling scaling;
  PlanLadder plans;
  // The scales that it has come in.
  double smallest = 0;
  double largest = 0;
  // Its times are those of cold code, or it made storages that later steps start with.
  bool provisional = true;
  // It does not train, and the program did not end it. The built-in planner always plans these.
  bool inferred = false;
  Hash successor = 0;
};

// The last few kinds of step, and a bounded set of plans for each. Not thread-safe.
class PlanCache {
 public:
  explicit PlanCache(Planning planning) : planning_(planning) {}

  // Takes a finished step. `followed` is the plan that it ended on, if it had one for its kind.
  // It may destroy any KnownStep.
  void learn(Trace trace, const Limits& limits, const CompiledPlan* followed,
             bool inferred = false);
  // The budget has changed by that much, so the plans are made again.
  void add_memory(Bytes size);
  // Null if there is none, and it may not make one.
  std::shared_ptr<FuturePlan> compiled(KnownStep& known, int notch);

  // Ignores a plan for a step that it has forgotten since. Throws PlanError.
  void set_plan(Hash structure, Plan plan);

  std::list<KnownStep>& steps() { return steps_; }  // most recently seen first
  bool empty() const { return steps_.empty(); }
  KnownStep* find(Hash structure);
  // The most recent kind that is not inferred, or null.
  KnownStep* last_trained();
  std::int64_t plans_built() const { return planners_.built; }

 private:
  // Returns false if the known step no longer describes its kind.
  bool update(KnownStep& known, const Trace& trace, const Limits& limits,
              const CompiledPlan* followed);
  void add(Trace trace, const Limits& limits, std::list<KnownStep>::iterator outdated,
           bool inferred);
  void forget_oldest();
  bool plans_itself(const KnownStep& known) const {
    return planning_ != Planning::kByProgram || known.inferred;
  }
  void plan_ahead(KnownStep& known);

  const Planning planning_;
  bool guessed_ = false;  // whether the newest step is not as it was recorded
  Planners planners_;
  std::list<KnownStep> steps_;  // dies first, which stops the planner
};

}  // namespace ebbtide
