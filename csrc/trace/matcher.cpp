#include "trace/matcher.h"

#include <algorithm>
#include <unordered_set>

namespace ebbtide {
namespace {

// How far to look for an operator whose arguments give no clue.
constexpr OpIndex kLookAhead = 4;
// Bounds the search among the uses of one storage, such as a recurrent weight.
constexpr int kMostCandidates = 16;

// After a skipped layer, the weight tells the place and the activation misleads.
int weight_of(const Slot& slot) { return slot.carried() ? 2 : 1; }

}  // namespace

Matcher::Matcher(const Trace& known, const TraceIndex& index, std::span<const StorageFacts> live)
    : known_(known), index_(index), storages_(known.slots.size(), StorageId::kNone) {
  std::unordered_set<StorageId> alive;
  std::unordered_map<Hash, StorageId> youngest;
  for (const StorageFacts& storage : live) {
    alive.insert(storage.id);
    if (storage.lineage == 0) continue;
    youngest[storage.lineage] = std::max(youngest[storage.lineage], storage.id);
  }
  for (SlotIndex slot = 0; slot < std::ssize(known.slots); ++slot) {
    const Slot& role = known.slots[slot];
    if (role.carried() && alive.contains(role.storage.id)) bind(slot, role.storage.id);
  }
  for (SlotIndex slot = 0; slot < std::ssize(known.slots); ++slot) {
    const Slot& role = known.slots[slot];
    if (!role.carried() || storages_[slot] != StorageId::kNone) continue;
    const auto heir = youngest.find(role.storage.lineage);
    if (heir != youngest.end() && !slots_.contains(heir->second)) bind(slot, heir->second);
  }
}

std::optional<OpIndex> Matcher::match(const Op& live, std::span<const StorageId> arguments) {
  const bool expected = cursor_ < known_.size() &&
                        known_.ops[cursor_].signature == live.signature &&
                        !fit(cursor_, arguments).conflict;
  const std::optional<OpIndex> op = expected ? cursor_ : search(live, arguments);
  if (!op) return std::nullopt;
  if (const Op& known = known_.ops[*op]; known.signature == live.signature) {
    for (std::size_t i = 0; i < arguments.size(); ++i) bind(known.uses[i].slot, arguments[i]);
  }
  cursor_ = *op + 1;
  return op;
}

Matcher::Fit Matcher::fit(OpIndex op, std::span<const StorageId> arguments) const {
  Fit result;
  for (std::size_t i = 0; i < arguments.size(); ++i) {
    const std::optional<SlotIndex> slot = slot_of(arguments[i]);
    if (!slot) continue;
    if (*slot != known_.ops[op].uses[i].slot) {
      result.conflict = true;
    } else {
      result.agreement += weight_of(known_.slots[*slot]);
    }
  }
  return result;
}

// For an operator with another number of arguments, whose positions tell nothing.
Matcher::Fit Matcher::loose_fit(OpIndex op, std::span<const StorageId> arguments) const {
  const auto uses = std::span(known_.ops[op].uses).first(known_.ops[op].arguments);
  Fit result;
  for (const StorageId argument : arguments) {
    const std::optional<SlotIndex> slot = slot_of(argument);
    if (!slot) continue;
    if (std::ranges::find(uses, *slot, &Use::slot) == uses.end()) {
      result.conflict = true;
    } else {
      result.agreement += weight_of(known_.slots[*slot]);
    }
  }
  return result;
}

// The candidate whose arguments agree best; of equals, the nearest ahead.
std::optional<OpIndex> Matcher::search(const Op& live, std::span<const StorageId> arguments) const {
  std::optional<OpIndex> best;
  std::pair<int, OpIndex> best_score;
  const auto consider = [&](OpIndex op) {
    const Op& known = known_.ops[op];
    const bool exact = known.signature == live.signature;
    if (!exact && (known.arguments == live.arguments || known.name != live.name)) return;
    const Fit found = exact ? fit(op, arguments) : loose_fit(op, arguments);
    if (!exact && (found.conflict || found.agreement == 0)) return;
    const OpIndex ahead = op >= cursor_ ? op - cursor_ : op - cursor_ + known_.size();
    const std::pair score(found.agreement, -ahead);
    if (best && score <= best_score) return;
    best = op;
    best_score = score;
  };
  for (OpIndex op = cursor_; op < std::min(cursor_ + kLookAhead, known_.size()); ++op) consider(op);
  for (const StorageId argument : arguments) {
    const std::optional<SlotIndex> slot = slot_of(argument);
    if (!slot) continue;
    const std::vector<OpIndex>& uses = index_.uses[*slot];
    const auto next = std::ranges::lower_bound(uses, cursor_) - uses.begin();
    for (int i = 0; i < std::min<int>(kMostCandidates, std::ssize(uses)); ++i) {
      consider(uses[(next + i) % uses.size()]);
    }
  }
  return best;
}

void Matcher::bind_results(OpIndex op, std::span<const StorageId> results) {
  const Op& known = known_.ops[op];
  const std::size_t count = std::min(results.size(), known.uses.size() - known.arguments);
  for (std::size_t i = 0; i < count; ++i) bind(known.uses[known.arguments + i].slot, results[i]);
}

void Matcher::catch_up(const Trace& live, OpIndex count) {
  for (OpIndex op = 0; op < count; ++op) {
    const std::vector<Use>& ours = known_.ops[op].uses;
    const std::vector<Use>& theirs = live.ops[op].uses;
    for (std::size_t i = 0; i < std::min(ours.size(), theirs.size()); ++i) {
      const Slot& slot = live.slots[theirs[i].slot];
      if (slot.survives()) bind(ours[i].slot, slot.storage.id);
    }
  }
  cursor_ = count;
}

void Matcher::forget(StorageId storage) {
  if (const auto entry = slots_.extract(storage)) storages_[entry.mapped()] = StorageId::kNone;
}

std::optional<SlotIndex> Matcher::slot_of(StorageId storage) const {
  const auto entry = slots_.find(storage);
  return entry == slots_.end() ? std::nullopt : std::optional(entry->second);
}

void Matcher::bind(SlotIndex slot, StorageId storage) {
  if (storages_[slot] == storage) return;
  forget(storages_[slot]);
  forget(storage);
  storages_[slot] = storage;
  slots_[storage] = slot;
}

}  // namespace ebbtide
