#include "trace/setup.h"

#include <algorithm>

namespace ebbtide {
namespace {

// Weights are at least this part of what a step leaves behind, and a batch is less.
constexpr Bytes kLeastShareOfWeights = 8;

// The operators before the first activation, up to the last that writes something lasting.
OpIndex end_of_model_building(const Trace& trace) {
  OpIndex first_activation = kAfterStep;
  for (const Slot& slot : trace.slots) {
    if (slot.droppable && !slot.carried() && !slot.survives() &&
        trace.ops[slot.born].arguments > 0) {
      first_activation = std::min(first_activation, slot.born);
    }
  }
  if (first_activation == kAfterStep) return 0;
  const auto writes_lasting = [&](const Use& use) {
    return use.writes && trace.slots[use.slot].survives();
  };
  OpIndex end = first_activation;
  while (end > 0 && std::ranges::none_of(trace.ops[end - 1].uses, writes_lasting)) --end;

  Bytes built = 0;
  Bytes lasting = 0;
  for (const Slot& slot : trace.slots) {
    if (!slot.survives()) continue;
    lasting += slot.size();
    if (!slot.carried() && slot.born < end) built += slot.size();
  }
  return built * kLeastShareOfWeights >= lasting ? end : 0;
}

std::vector<bool> find_setup(const Trace& trace) {
  std::vector<OpIndex> last_write(trace.slots.size());
  for (OpIndex op = 0; op < trace.size(); ++op) {
    for (const Use& use : trace.ops[op].uses) {
      if (use.writes) last_write[use.slot] = op;
    }
  }
  const OpIndex built = end_of_model_building(trace);
  std::vector<bool> setup(trace.size());
  for (OpIndex op = 0; op < trace.size(); ++op) {
    const std::vector<Use>& uses = trace.ops[op].uses;
    // State starts from nothing, is changed in place, and lasts.
    const bool makes_state = trace.ops[op].arguments == 0 && uses.size() == 1 &&
                             trace.slots[uses[0].slot].survives() && last_write[uses[0].slot] > op;
    setup[op] = op < built || makes_state;
  }
  return setup;
}

}  // namespace

Trace without_setup(Trace first) {
  const std::vector<bool> setup = find_setup(first);
  if (std::ranges::count(setup, true) == 0) return first;

  Trace second;
  std::vector<OpIndex> places;  // of the first step's operators
  for (OpIndex op = 0; op < first.size(); ++op) {
    places.push_back(second.size());
    if (setup[op]) continue;
    first.ops[op].prefix = mix(second.structure(), first.ops[op].signature);
    second.ops.push_back(std::move(first.ops[op]));
  }
  places.push_back(second.size());

  std::vector<SlotIndex> numbers;
  for (Slot slot : first.slots) {
    numbers.push_back(static_cast<SlotIndex>(second.slots.size()));
    if (!slot.survives()) slot.end = places[slot.end];
    if (!slot.carried()) slot.born = setup[slot.born] ? kBeforeStep : places[slot.born];
    slot.droppable = slot.droppable && !slot.carried();
    if (slot.end > 0) second.slots.push_back(slot);
  }
  for (Op& op : second.ops) {
    for (Use& use : op.uses) use.slot = numbers[use.slot];
  }
  return second;
}

}  // namespace ebbtide
