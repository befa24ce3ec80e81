#pragma once

#include <map>

#include "engine/steps/future_plan.h"
#include "trace/scaling.h"

namespace ebbtide {

// The plans for one kind of step, one for each *notch* of its size. Once the step has come in two
// sizes, all between them are planned ahead. While a plan is being made, an earlier one for that
// notch, or one for a slightly larger size, stands in. Failing that, a device follows a
// sketch. Not thread-safe.
class PlanLadder {
 public:
  // The notch whose plan serves that scale, and the scale that a notch is planned for.
  static int notch_for(double scale);
  static double scale_of(int notch);

  // `planners` must outlive it.
  PlanLadder(Planners& planners, std::shared_ptr<const Trace> trace)
      : planners_(planners), trace_(std::move(trace)) {}

  // The plans so far are made again, as they are needed.
  void restart(const Scaling& scaling, const Limits& limits);
  void clear() { rungs_.clear(); }
  const Limits& limits() const { return limits_; }

  // With `exact`, it waits for that notch's own plan.
  std::shared_ptr<FuturePlan> plan_for(int notch, bool exact);
  // Starts the plans that are missing or outdated, from `lowest` to `highest`.
  void plan_ahead(int lowest, int highest);
  // A plan that was made elsewhere, which `only_plan` then gives. That is null until then.
  void set_only_plan(std::shared_ptr<const CompiledPlan> plan);
  std::shared_ptr<FuturePlan> only_plan() const;

  bool has_no_plan_yet() const;
  // The least that the host must grow to for an interim plan to be replaced, or kUnlimited.
  Bytes host_awaited() const;

 private:
  struct Rung {
    std::shared_ptr<FuturePlan> current;  // null if it is outdated
    std::shared_ptr<FuturePlan> earlier;  // or a sketch
  };

  std::size_t most_rungs() const;
  std::shared_ptr<FuturePlan> make(int notch, Effort effort) const;
  void start(int notch);
  std::shared_ptr<FuturePlan> stand_in(int notch) const;
  std::vector<Drop> nearest_drops(int notch) const;

  Planners& planners_;
  const std::shared_ptr<const Trace> trace_;
  std::shared_ptr<const Scaling> scaling_;
  Limits limits_;
  std::map<int, Rung> rungs_;
};

}  // namespace ebbtide
