#pragma once

#include <unordered_set>

#include "plan/simulator.h"

namespace ebbtide {

// A plan, with what following it needs to look up. It never changes.
struct CompiledPlan {
  struct Eviction {
    SlotIndex slot = 0;
    bool drop = false;
    OpIndex from = 0;
    OpIndex until = 0;
    bool to_disk = false;
  };

  // The plan must be valid. An interim plan is told what the lasting one needs of the host.
  CompiledPlan(const Trace& trace, Plan chosen, const Limits& made_for, Bytes host_to_come = 0);
  CompiledPlan(const CompiledPlan&) = delete;
  CompiledPlan& operator=(const CompiledPlan&) = delete;

  // Those that start at `position`, or with `overdue`, all that should be under way there.
  std::vector<Eviction> due(OpIndex position, bool overdue) const;

  // Whether the step's first operators would wait for it, if it were loaded only then.
  bool is_needed_at_start(SlotIndex slot) const { return first_needed_.contains(slot); }

  const Plan plan;
  const Limits limits;
  const Bytes roomy_peak;
  const Folded step;
  const Prediction prediction;
  const bool interim;
  const Bytes host_wanted;
  std::vector<std::vector<const Swap*>> by_slot;  // each in order of need
  std::vector<Eviction> evictions;                // in order of start
  OpIndex next_steps_loads_at = 0;                // for those

 private:
  void find_first_needed();

  std::unordered_set<SlotIndex> first_needed_;
};

}  // namespace ebbtide
