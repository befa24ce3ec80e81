#include "plan/row_blocks.h"

#include "plan/budget_model.h"

#include <set>

namespace ebbtide {
namespace {

// A loss holds three tensors like its result at once, beside its input.
constexpr Bytes kResultsInChain = 4;

constexpr Bytes kScratchShare = 12;

// Rewrites a trace, one operator at a time, as the Slicer and the LeafLoader would run it.
class TraceSlicer {
 public:
  TraceSlicer(const Trace& trace, const Limits& limits, const Deferrals& deferrals)
      : old_(trace), limits_(limits), deferrals_(deferrals), slots_(trace.slots) {}

  SlicedTrace slice() && {
    std::vector<OpIndex> places;  // of the old operators, among the new
    for (now_ = 0; now_ < old_.size(); ++now_) {
      places.push_back(static_cast<OpIndex>(ops_.size()));
      add(old_.ops[now_]);
    }
    places.push_back(static_cast<OpIndex>(ops_.size()));
    return finish(places);
  }

 private:
  struct Chain {
    std::set<SlotIndex> leaves;
    std::set<OpIndex> ops;
    int depth = 1;
  };

  void add(const Op& op) {
    const std::span<const Use> arguments(op.uses.data(), op.arguments);
    const std::span<const Use> results = std::span(op.uses).subspan(op.arguments);
    const RowChoice choice = choose(op);
    if (choice == RowChoice::kWhole) {
      for (const Use& use : arguments) build(use.slot, op);
      return append(op);
    }

    Chain chain{.leaves = {}, .ops = {now_}};
    for (const Use& use : arguments) {
      const auto earlier = deferred_.find(use.slot);
      if (earlier == deferred_.end()) {
        chain.leaves.insert(use.slot);
      } else {
        chain.leaves.insert(earlier->second.leaves.begin(), earlier->second.leaves.end());
        chain.ops.insert(earlier->second.ops.begin(), earlier->second.ops.end());
        chain.depth = std::max(chain.depth, earlier->second.depth + 1);
      }
    }
    const bool in_place = std::ranges::any_of(arguments, &Use::writes);
    if (!in_place && (choice == RowChoice::kInBlocks || results.size() != 1 ||
                      must_be_built(chain, results.front().slot))) {
      return run(chain, op, results, -1);
    }
    const SlotIndex result =
        in_place ? std::ranges::find_if(arguments, &Use::writes)->slot : results.front().slot;
    const bool too_deep = chain.depth >= kDeepestChain;
    deferred_[result] = std::move(chain);
    if (too_deep) build(result, op);
  }

  RowChoice choose(const Op& op) const {
    if (op.row_key == 0) return RowChoice::kWhole;
    const auto planned = deferrals_.find(op.row_key);
    RowWiseCall call{.arguments = op.scratch,
                     .in_graph = true,
                     .planned = planned != deferrals_.end() ? planned->second : kUnlimited};
    for (int i = 0; i < std::ssize(op.uses); ++i) {
      const auto [slot, writes, overwrites] = op.uses[i];
      const bool deferred = deferred_.contains(slot);
      if (i < op.arguments && slots_[slot].born == now_) return RowChoice::kWhole;
      if (i < op.arguments && writes) return deferred ? RowChoice::kDefer : RowChoice::kWhole;
      (i < op.arguments ? call.arguments : call.result) += slots_[slot].size();
      if (deferred) call.deferred = std::max(call.deferred, slots_[slot].size());
    }
    return choose_for_rows(call, limits_.memory - op.fixed);
  }

  bool must_be_built(const Chain& chain, SlotIndex result) const {
    std::vector<Bytes> leaves;
    for (const SlotIndex leaf : chain.leaves) leaves.push_back(slots_[leaf].size());
    return is_too_heavy(leaves, slots_[result].size(), limits_.memory);
  }

  void build(SlotIndex slot, const Op& user) {
    const auto entry = deferred_.extract(slot);
    if (!entry) return;
    const auto is_spent = [&](SlotIndex leaf) {
      return old_.slots[leaf].end <= now_ && slots_[leaf].size() == slots_[slot].size();
    };
    const auto spent = std::ranges::find_if(entry.mapped().leaves, is_spent);
    const Use result{.slot = slot, .writes = true};
    run(entry.mapped(), user, {&result, 1}, spent != entry.mapped().leaves.end() ? *spent : -1);
  }

  void run(const Chain& chain, const Op& last, std::span<const Use> results,
           SlotIndex overwritten) {
    Op op{.name = last.name, .uses = {}, .seconds = 0, .fixed = last.fixed};
    for (const OpIndex each : chain.ops) op.seconds += old_.ops[each].seconds;
    op.in_blocks = true;
    op.scratch = limits_.memory / kScratchShare;
    Bytes room = limits_.memory - op.fixed - op.scratch;
    for (const Use& result : results) room -= slots_[result.slot].size();
    for (const SlotIndex leaf : chain.leaves) {
      needed_until_[leaf] = static_cast<OpIndex>(ops_.size()) + 1;
      if (leaf == overwritten || (room -= slots_[leaf].size()) >= 0) {
        op.uses.push_back({.slot = leaf});
      } else {
        op.seconds += limits_.machine.read_time(slots_[leaf].size());
      }
    }
    op.arguments = static_cast<int>(op.uses.size());
    if (overwritten >= 0) {
      append(op);
      op.uses.clear();
      op.arguments = 0;
      op.seconds = 0;
    }
    op.uses.insert(op.uses.end(), results.begin(), results.end());
    append(op);
  }

  void append(const Op& op) {
    for (const Use& use : std::span(op.uses).subspan(op.arguments)) {
      born_[use.slot] = static_cast<OpIndex>(ops_.size());
    }
    ops_.push_back(op);
  }

  // The slots that were never built leave the trace.
  SlicedTrace finish(const std::vector<OpIndex>& places) {
    SlicedTrace sliced;
    std::vector<SlotIndex> numbers(slots_.size());
    const OpIndex last = places.back() - 1;
    for (SlotIndex index = 0; index < std::ssize(slots_); ++index) {
      Slot slot = slots_[index];
      if (deferred_.contains(index)) {
        sliced.sliced += slot.size();
        continue;
      }
      const auto born = born_.find(index);
      if (!slot.carried()) {
        slot.born = born != born_.end() ? born->second : std::min(places[slot.born], last);
      }
      if (!slot.survives()) {
        slot.end = std::max({places[slot.end], needed_until_[index], slot.born + 1});
      }
      numbers[index] = static_cast<SlotIndex>(sliced.trace.slots.size());
      sliced.trace.slots.push_back(slot);
    }
    for (Op& op : ops_) {
      for (Use& use : op.uses) use.slot = numbers[use.slot];
    }
    sliced.trace.ops = std::move(ops_);
    return sliced;
  }

  const Trace& old_;
  const Limits& limits_;
  const Deferrals& deferrals_;
  const std::vector<Slot>& slots_;
  OpIndex now_ = 0;
  std::vector<Op> ops_;
  std::unordered_map<SlotIndex, Chain> deferred_;
  std::unordered_map<SlotIndex, OpIndex> born_;
  std::unordered_map<SlotIndex, OpIndex> needed_until_;
};

// The large results that are alive at the step's peak, and that only row-wise operators read.
Deferrals candidates_at_peak(const Trace& trace, const TraceIndex& index, Bytes limit) {
  const auto peak = std::ranges::max_element(index.demand) - index.demand.begin();
  const auto is_row_wise = [&](OpIndex op) { return trace.ops[op].row_key != 0; };
  Deferrals found;
  // All the calls with a key are deferred, and one whose result is then built only loses by it.
  std::set<Hash> needed_whole;
  for (SlotIndex number = 0; number < std::ssize(trace.slots); ++number) {
    const Slot& slot = trace.slots[number];
    if (slot.carried() || !is_worth_deferring(slot.size(), limit) || !is_row_wise(slot.born)) {
      continue;
    }
    const Hash key = trace.ops[slot.born].row_key;
    if (slot.survives() || !std::ranges::all_of(index.uses[number], is_row_wise)) {
      needed_whole.insert(key);
    } else if (slot.born <= peak && peak < slot.end) {
      found.try_emplace(key, slot.size() / 2);  // with a margin, for batches of another length
    }
  }
  for (const Hash key : needed_whole) found.erase(key);
  return found;
}

}  // namespace

RowChoice choose_for_rows(const RowWiseCall& call, Bytes room) {
  // A result that is much smaller than its arguments, such as a loss, ends a chain.
  if (call.deferred > 0) {
    return call.result >= std::min(call.deferred / 8, room / 16) ? RowChoice::kDefer
                                                                 : RowChoice::kInBlocks;
  }
  if (call.arguments + call.result > operator_share(room)) {
    return call.result >= room / 16 ? RowChoice::kDefer : RowChoice::kInBlocks;
  }
  const bool chain_is_too_large = call.in_graph && kResultsInChain * call.result > room;
  return chain_is_too_large || call.result >= call.planned ? RowChoice::kDeferIfPossible
                                                           : RowChoice::kWhole;
}

// A result that is a large part of the room stays deferred, since its leaves can be streamed.
bool is_too_heavy(std::span<const Bytes> leaves, Bytes result, Bytes room) {
  constexpr Bytes kMostLeavesForResult = 2;
  constexpr Bytes kMostLeavesForLargeResult = 4;
  Bytes held = 0;
  // A leaf of which it reads only a part is no reason to build it.
  for (const Bytes leaf : leaves) held += std::min(leaf, 2 * result);
  const bool large = kResultsInChain * result > room;
  return held > result / 4 + result * (large ? kMostLeavesForLargeResult : kMostLeavesForResult);
}

void add_deferrals(const Trace& trace, const Limits& limits, Deferrals& deferrals) {
  if (!limits.recompute || std::ranges::none_of(trace.ops, &Op::row_key)) return;
  const TraceIndex whole(trace);
  if (whole.peak() <= limits.memory) return;
  Deferrals candidates = candidates_at_peak(trace, whole, limits.memory);
  if (candidates.empty()) return;

  const TraceIndex sliced(slice_trace(trace, limits, candidates).trace);
  const Bytes saved = whole.peak() - std::max(sliced.peak(), limits.memory);
  if (saved <= 0) return;
  // A peak comes and goes faster than the link could make room for it, so at least one way shows.
  const Seconds swapping = limits.machine.write_time(saved) + 2 * limits.machine.cost(saved);
  if (sliced.start.back() - whole.start.back() < swapping) deferrals.merge(candidates);
}

SlicedTrace slice_trace(const Trace& trace, const Limits& limits, const Deferrals& deferrals) {
  if (!limits.recompute || std::ranges::none_of(trace.ops, &Op::row_key)) return {.trace = trace};
  SlicedTrace sliced = TraceSlicer(trace, limits, deferrals).slice();
  // Nothing read any result, so there is no step left to plan.
  return sliced.trace.ops.empty() ? SlicedTrace{.trace = trace} : sliced;
}

}  // namespace ebbtide
