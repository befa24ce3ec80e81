#pragma once

#include <optional>
#include <span>
#include <unordered_map>

#include "trace/trace.h"

namespace ebbtide {

// Follows a live step through a known one: which operator is this, and which role has each
// storage? It goes by signatures and roles, not by positions, addresses or sizes, so it finds its
// place again after operators that were added, skipped or repeated.
//
// Small storages are not traced, so an operator may gain or lose an argument when sizes change.
class Matcher {
 public:
  // `known` and `index` must outlive it. `live` holds the storages that the step starts with.
  Matcher(const Trace& known, const TraceIndex& index, std::span<const StorageFacts> live);

  // The known operator that a live one stands for, if any. The cursor moves past it.
  std::optional<OpIndex> match(const Op& live, std::span<const StorageId> arguments);
  void bind_results(OpIndex op, std::span<const StorageId> results);
  // Takes over a step in progress, whose first `count` operators are the same as the known ones.
  void catch_up(const Trace& live, OpIndex count);
  void forget(StorageId storage);

  OpIndex cursor() const { return cursor_; }
  std::optional<SlotIndex> slot_of(StorageId storage) const;
  StorageId storage_of(SlotIndex slot) const { return storages_[slot]; }

 private:
  struct Fit {
    int agreement = 0;
    bool conflict = false;
  };
  Fit fit(OpIndex op, std::span<const StorageId> arguments) const;
  Fit loose_fit(OpIndex op, std::span<const StorageId> arguments) const;
  std::optional<OpIndex> search(const Op& live, std::span<const StorageId> arguments) const;
  void bind(SlotIndex slot, StorageId storage);

  const Trace& known_;
  const TraceIndex& index_;
  OpIndex cursor_ = 0;
  std::vector<StorageId> storages_;
  std::unordered_map<StorageId, SlotIndex> slots_;
};

}  // namespace ebbtide
