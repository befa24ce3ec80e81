#include "trace/recorder.h"

#include <algorithm>
#include <utility>

namespace ebbtide {

void Recorder::begin_op(std::string_view name, Hash kind, int arguments) {
  const Hash signature = mix(kind, arguments);
  const Hash prefix = mix(trace_.structure(), signature);
  trace_.ops.push_back(
      {.name = name, .signature = signature, .prefix = prefix, .uses = {}, .arguments = arguments});
}

void Recorder::add_use(const StorageFacts& storage, bool writes, bool overwrites) {
  trace_.ops.back().uses.push_back(
      {.slot = slot_of(storage), .writes = writes, .overwrites = overwrites});
}

void Recorder::end_op(Seconds seconds, Bytes scratch, Bytes fixed,
                      std::optional<Seconds> replay_seconds) {
  Op& op = trace_.ops.back();
  op.seconds = seconds;
  op.scratch = scratch;
  op.fixed = fixed;
  op.replay_seconds = replay_seconds;
}

void Recorder::retime(OpIndex op, Seconds seconds) {
  trace_.ops[op].seconds = seconds;
  if (trace_.ops[op].replay_seconds) trace_.ops[op].replay_seconds = seconds;
}

void Recorder::note_droppable(const StorageFacts& storage, bool droppable) {
  const auto entry = slots_.find(storage.id);
  if (entry != slots_.end()) trace_.slots[entry->second].droppable = droppable;
}

void Recorder::note_policy(const StorageFacts& storage, SavePolicy policy) {
  trace_.slots[slot_of(storage)].policy = policy;
}

void Recorder::note_hidden_use(const StorageFacts& storage) {
  trace_.slots[slot_of(storage)].plannable = false;
}

void Recorder::note_free(const StorageFacts& storage) {
  const SlotIndex index = slot_of(storage);
  slots_.erase(storage.id);
  Slot& slot = trace_.slots[index];
  slot.end = trace_.size();
  // A slot that the trace never saw in use would only make it grow, with no operator to bound it.
  const bool last = index + 1 == std::ssize(trace_.slots);
  const bool brief = std::max(slot.born, 0) + 1 >= slot.end;
  const auto is_used = [&] {
    return !trace_.ops.empty() && std::ranges::any_of(trace_.ops.back().uses, [&](const Use& use) {
      return use.slot == index;
    });
  };
  if (last && brief && !is_used()) trace_.slots.pop_back();
}

Hash Recorder::note_survivor(const StorageFacts& storage) {
  const SlotIndex index = slot_of(storage);
  const Slot& slot = trace_.slots[index];
  if (slot.carried()) return storage.lineage;
  const Op& creator = trace_.ops[slot.born];
  const auto place = std::ranges::find(creator.uses, index, &Use::slot) - creator.uses.begin();
  return mix(creator.prefix, place);
}

Trace Recorder::finish() {
  step_start_ = clock();
  slots_.clear();
  return std::exchange(trace_, {});
}

SlotIndex Recorder::slot_of(const StorageFacts& storage) {
  const auto [entry, added] = slots_.try_emplace(storage.id, std::ssize(trace_.slots));
  if (added) {
    // A storage born while the clock read n came from operator n - 1, or just after it.
    const bool born_here = storage.born > step_start_ && storage.born <= clock();
    trace_.slots.push_back(
        {.storage = storage,
         .born = born_here ? static_cast<OpIndex>(storage.born - step_start_ - 1) : kBeforeStep});
  }
  return entry->second;
}

}  // namespace ebbtide
