#pragma once

#include "plan/budget_model.h"
#include "plan/planner.h"
#include "plan/simulator.h"

namespace ebbtide {

// What a recorded step would do under other budgets and limits. Its methods are thread-safe.
class Forecaster {
 public:
  // The session in which the step was recorded.
  struct Run {
    BudgetModel::Kind kind;
    Bytes budget;
    Bytes limit;
    Bytes headroom;
    Bytes released_code;
  };

  // The trace must be valid.
  Forecaster(Trace trace, const Run& run, Effort effort);

  // Of large storages at each operator's peak, if nothing is moved.
  const std::vector<Bytes>& demand() const { return index_.demand; }
  // With all the libraries' code resident.
  Bytes overhead() const { return model_.overhead; }
  Bytes roomy_peak() const { return peak_demand_ + overhead(); }
  // The smallest budget in which nothing moves.
  Bytes roomy_budget() const { return model_.budget_for(peak_demand_ + peak_demand_ / 100); }

  // These two ignore `limits.memory`.
  Bytes smallest_budget(const Limits& limits) const;
  // Its peak is the whole budget's, and not just the storages'.
  Prediction predict(Bytes budget, const Limits& limits) const;

 private:
  Bytes least_for_operators(const Limits& limits) const;
  Prediction plan(Limits limits, Bytes memory) const;
  Bytes smallest_planned(const Limits& limits, Bytes too_little) const;

  const Trace trace_;
  const TraceIndex index_;
  const Bytes peak_demand_;
  const Effort effort_;
  const Bytes releasable_code_;
  BudgetModel model_;
};

}  // namespace ebbtide
