#include "engine/steps/loop_residents.h"

#include <algorithm>
#include <cmath>
#include <numbers>
#include <span>

#include "plan/budget_model.h"

namespace ebbtide {
namespace {

// The time that the loads take, over that of computing. Above this, it hardly matters where in the
// pass they are.
constexpr double kBoundByLink = 4;

bool is_state(const Slot& slot) { return slot.carried() != slot.survives(); }

}  // namespace

// A pass hands its state, such as a key/value cache, on to the next. Swapping that takes a write as
// well as a read, and a weight takes only the read.
void LoopResidents::mark(Trace& pass, const Limits& limits, const IsResident& is_resident) {
  const TraceIndex index(pass);
  if (index.peak() <= limits.memory) return;
  Bytes state = 0;
  for (const Slot& slot : pass.slots) state += is_state(slot) && slot.survives() ? slot.size() : 0;
  if (state > limits.memory / 2) return;
  for (SlotIndex id = 0; id < std::ssize(pass.slots); ++id) {
    Slot& slot = pass.slots[id];
    if (is_state(slot) && slot.policy == SavePolicy::kNone && !index.uses[id].empty()) {
      slot.policy = SavePolicy::kKeep;
    }
  }
  mark_weights(pass, index, limits, is_resident);
}

// Any set of weights that fills the room leaves the fewest bytes to load, if it stays the same from
// plan to plan. It is spread over the pass, so that loads overlap computing. Where that gains
// little, it is the weights that are resident already.
void LoopResidents::mark_weights(Trace& pass, const TraceIndex& index, const Limits& limits,
                                 const IsResident& is_resident) {
  struct Weight {
    Slot* slot;
    OpIndex first_use;
    double place = 0;
  };
  std::vector<Weight> weights;
  Bytes all = 0;
  Bytes lasting = 0;
  for (SlotIndex id = 0; id < std::ssize(pass.slots); ++id) {
    Slot& slot = pass.slots[id];
    if (!slot.carried() || !slot.survives() || !slot.plannable) continue;
    lasting += slot.size();
    if (index.uses[id].empty() || slot.policy != SavePolicy::kNone) continue;
    weights.push_back({&slot, index.uses[id].front()});
    all += slot.size();
  }
  const Bytes room = limits.memory - drift(limits.memory) - (index.peak() - lasting);
  const double loading = limits.machine.read_time(all - room) / std::max(index.start.back(), 1e-9);
  if (weights.empty() || all <= room) return;

  // Every prefix of this order is evenly spread.
  std::ranges::stable_sort(weights, {}, &Weight::first_use);
  for (std::size_t i = 0; i < weights.size(); ++i)
    weights[i].place = std::fmod(static_cast<double>(i) * std::numbers::phi, 1);
  // A window for one of the largest would cost more than keeping it.
  const Bytes outsize = 4 * all / std::ssize(weights);
  std::ranges::sort(weights, {}, [&](const Weight& weight) {
    const StorageId id = weight.slot->storage.id;
    const bool is_outsize = weight.slot->size() > outsize && 2 * weight.slot->size() < room;
    return std::tuple(!is_outsize, loading > kBoundByLink && !is_resident(id),
                      !weights_.contains(id), weight.place);
  });
  // The rest pass through a window, in which one is read while the next arrives.
  Bytes kept = all;
  Bytes largest = 0;
  std::size_t count = weights.size();
  for (; count > 0 && kept + largest + largest / 2 > room; --count) {
    kept -= weights[count - 1].slot->size();
    largest = std::max(largest, weights[count - 1].slot->size());
  }
  weights_.clear();
  for (const Weight& weight : std::span(weights).first(count)) {
    weight.slot->policy = SavePolicy::kKeep;
    weights_.insert(weight.slot->storage.id);
  }
}

}  // namespace ebbtide
