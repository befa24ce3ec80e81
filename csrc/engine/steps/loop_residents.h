#pragma once

#include <functional>
#include <unordered_set>

#include "plan/plan.h"

namespace ebbtide {

// Tells the planner what a loop without gradients should keep from pass to pass, which it cannot
// see in one pass's trace.
class LoopResidents {
 public:
  using IsResident = std::function<bool(StorageId)>;

  // Gives those slots the policy kKeep.
  void mark(Trace& pass, const Limits& limits, const IsResident& is_resident);

 private:
  void mark_weights(Trace& pass, const TraceIndex& index, const Limits& limits,
                    const IsResident& is_resident);

  std::unordered_set<StorageId> weights_;  // that the last pass was to keep
};

}  // namespace ebbtide
