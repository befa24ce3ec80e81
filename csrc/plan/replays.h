#pragma once

#include <span>

#include "plan/plan.h"

namespace ebbtide {

// A step as it runs under some drops. Each replay is folded into the operator that asks for it,
// which then takes its time, its inputs and its temporaries too. So positions stay what they were,
// and swaps are planned and simulated with no thought of replays.
struct Folded {
  explicit Folded(Trace with_replays) : trace(std::move(with_replays)), index(trace) {}

  Trace trace;  // hole i is drop i's
  TraceIndex index;
  Bytes recomputed = 0;
  Seconds replay_seconds = 0;
};

// Which operators rebuild a slot, by the engine's rules. An input that is still as the operator
// saw it is used, or rebuilt for good if it is dropped. One that was freed or changed since is
// rebuilt as a temporary.
class Replays {
 public:
  // `trace` must outlive it.
  Replays(const Trace& trace, const Machine& machine);

  struct Cost {
    Seconds seconds = 0;
    std::vector<SlotIndex> inputs;  // of all the operators, temporaries among them
  };
  // Of rebuilding a slot at `position` if nothing else is dropped. Empty if that is impossible, or
  // takes very many operators.
  std::optional<Cost> cost(SlotIndex slot, OpIndex position) const;

  // Each drop must lie in a gap of its own. Throws PlanError if one cannot be rebuilt.
  Folded fold(std::span<const Drop> drops) const;

 private:
  class Folder;

  // The last operator before `position` that made or changed the slot, or kBeforeStep.
  OpIndex writer(SlotIndex slot, OpIndex position) const;
  // Whether the slot is, at `position`, as operator `reader` saw it.
  bool intact(SlotIndex slot, OpIndex reader, OpIndex position) const;
  std::optional<Seconds> replay_seconds(OpIndex op) const;

  const Trace& trace_;
  const Seconds cost_per_drop_;
  std::vector<std::vector<OpIndex>> writers_;  // for each slot, ascending
};

}  // namespace ebbtide
