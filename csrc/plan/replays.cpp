#include "plan/replays.h"

#include <algorithm>
#include <map>
#include <numeric>
#include <utility>

#include "base/errors.h"

namespace ebbtide {
namespace {

// Bounds the search behind one candidate, and so keeps planning linear.
constexpr std::size_t kLongestReplay = 48;

std::span<const Use> arguments(const Op& op) { return std::span(op.uses).first(op.arguments); }

}  // namespace

Replays::Replays(const Trace& trace, const Machine& machine)
    : trace_(trace), cost_per_drop_(machine.cost_per_drop), writers_(trace.slots.size()) {
  for (OpIndex op = 0; op < trace.size(); ++op) {
    for (const Use& use : trace.ops[op].uses) {
      if (use.writes) writers_[use.slot].push_back(op);
    }
  }
}

OpIndex Replays::writer(SlotIndex slot, OpIndex position) const {
  const auto after = std::ranges::lower_bound(writers_[slot], position);
  return after == writers_[slot].begin() ? kBeforeStep : *std::prev(after);
}

bool Replays::intact(SlotIndex slot, OpIndex reader, OpIndex position) const {
  return trace_.slots[slot].end > position && writer(slot, position) < reader;
}

std::optional<Seconds> Replays::replay_seconds(OpIndex op) const {
  return op == kBeforeStep ? std::nullopt : trace_.ops[op].replay_seconds;
}

std::optional<Replays::Cost> Replays::cost(SlotIndex slot, OpIndex position) const {
  Cost cost{.seconds = cost_per_drop_, .inputs = {}};
  std::vector<OpIndex> ops{writer(slot, position)};
  for (std::size_t next = 0; next < ops.size(); ++next) {
    const OpIndex op = ops[next];
    const std::optional<Seconds> seconds = replay_seconds(op);
    if (!seconds || ops.size() > kLongestReplay) return std::nullopt;
    cost.seconds += *seconds;
    for (const Use& use : arguments(trace_.ops[op])) {
      if (use.overwrites) continue;
      if (use.slot != slot && std::ranges::find(cost.inputs, use.slot) == cost.inputs.end()) {
        cost.inputs.push_back(use.slot);
      }
      if (intact(use.slot, op, position)) continue;
      const OpIndex maker = writer(use.slot, op);
      if (std::ranges::find(ops, maker) == ops.end()) ops.push_back(maker);
    }
  }
  return cost;
}

class Replays::Folder {
 public:
  Folder(const Replays& replays, std::span<const Drop> drops)
      : replays_(replays),
        source_(replays.trace_),
        trace_(source_),
        open_(source_.slots.size(), kNone),
        replayed_at_(source_.size(), kBeforeStep) {
    for (const Drop& drop : drops) {
      const OpIndex end = std::min(source_.slots[drop.slot].end, source_.size());
      trace_.holes.push_back({.slot = drop.slot, .from = drop.at, .to = end});
    }
  }

  Folded run() && {
    std::vector<int> order(trace_.holes.size());
    std::iota(order.begin(), order.end(), 0);
    std::ranges::stable_sort(order, {}, [&](int hole) { return trace_.holes[hole].from; });
    auto next = order.begin();
    for (OpIndex op = 0; op < source_.size(); ++op) {
      for (; next != order.end() && trace_.holes[*next].from == op; ++next) {
        open_[trace_.holes[*next].slot] = *next;
      }
      rebuild_for(op);
    }
    Folded folded(std::move(trace_));
    folded.recomputed = recomputed_;
    folded.replay_seconds = seconds_;
    return folded;
  }

 private:
  static constexpr int kNone = -1;

  void rebuild_for(OpIndex position) {
    ops_.clear();
    for (const Use& use : arguments(source_.ops[position])) {
      if (open_[use.slot] != kNone) replay(use.slot, position, position);
    }
    if (ops_.empty()) return;
    for (std::size_t next = 0; next < ops_.size(); ++next) {  // NOLINT(*-loop-convert): it grows
      const OpIndex op = ops_[next];
      for (const Use& use : arguments(source_.ops[op])) {
        if (use.overwrites) continue;
        if (replays_.intact(use.slot, op, position) && open_[use.slot] == kNone) {
          trace_.ops[position].uses.push_back({.slot = use.slot});
        } else {
          replay(use.slot, op, position);
        }
      }
    }
    std::ranges::sort(ops_);
    account(position);
  }

  // Asks for the slot as `reader` saw it.
  void replay(SlotIndex slot, OpIndex reader, OpIndex position) {
    const OpIndex op = replays_.writer(slot, reader);
    if (!replays_.replay_seconds(op)) {
      const std::string maker = op == kBeforeStep ? "no operator of this step made it"
                                                  : "operator " + std::to_string(op) + " (" +
                                                        std::string(source_.ops[op].name) +
                                                        ") cannot be run again";
      throw PlanError("a drop needs storage " + std::to_string(slot) + " rebuilt at position " +
                      std::to_string(position) + ", but " + maker);
    }
    if (std::exchange(replayed_at_[op], position) != position) ops_.push_back(op);
  }

  // Closes the holes that the replays fill, and finds the most that they hold at once.
  void account(OpIndex position) {
    Op& asker = trace_.ops[position];
    std::map<SlotIndex, std::pair<std::size_t, std::size_t>> held;  // from and to which replay
    Bytes later = 0;  // counted at this position, but not allocated yet
    for (std::size_t i = 0; i < ops_.size(); ++i) {
      const Op& op = source_.ops[ops_[i]];
      Seconds seconds = op.replay_seconds.value_or(0);
      for (const Use& use : op.uses) {
        if (use.writes) held.try_emplace(use.slot, i, i);
        if (held.contains(use.slot)) held[use.slot].second = i;
        const bool last = use.writes && replays_.intact(use.slot, ops_[i] + 1, position);
        if (!last || open_[use.slot] == kNone) continue;
        trace_.holes[std::exchange(open_[use.slot], kNone)].to = position;
        asker.uses.push_back({.slot = use.slot, .writes = true});
        restored_.push_back(use.slot);
        later += size(use.slot);
        seconds += replays_.cost_per_drop_;
      }
      asker.seconds += seconds;
      seconds_ += seconds;
    }
    recomputed_ += later;
    for (const SlotIndex slot : std::exchange(restored_, {})) held[slot].second = ops_.size();
    for (const Use& use : std::span(source_.ops[position].uses).subspan(asker.arguments)) {
      later += size(use.slot);
    }
    std::vector<Bytes> change(ops_.size() + 2);
    for (const auto& [slot, span] : held) {
      change[span.first] += size(slot);
      change[span.second + 1] -= size(slot);
    }
    Bytes live = -later;
    for (std::size_t i = 0; i < ops_.size(); ++i) {
      live += change[i];
      asker.replay_scratch = std::max(asker.replay_scratch, live + source_.ops[ops_[i]].scratch);
    }
  }

  Bytes size(SlotIndex slot) const { return source_.slots[slot].size(); }

  const Replays& replays_;
  const Trace& source_;
  Trace trace_;
  std::vector<int> open_;             // for each slot, the hole that it is in
  std::vector<OpIndex> replayed_at_;  // for each operator, the last position that replayed it
  std::vector<OpIndex> ops_;          // to replay at this position
  std::vector<SlotIndex> restored_;
  Bytes recomputed_ = 0;
  Seconds seconds_ = 0;
};

Folded Replays::fold(std::span<const Drop> drops) const { return Folder(*this, drops).run(); }

}  // namespace ebbtide
