#pragma once

#include "engine/operation.h"

namespace ebbtide {

enum class HintId : std::uint64_t { kNone = 0 };
// One run of a stretch of the program that gives hints. The framework numbers these two.
enum class RegionId : std::uint64_t {};
// Hints whose transfers the program launches itself.
enum class GroupId : std::uint64_t { kNone = 0 };

// What the program says, by hand, about a storage that a backward pass will need.
struct SwapHint {
  SavePolicy policy = SavePolicy::kNone;
  RegionId region{};
  GroupId group = GroupId::kNone;
  NodeNumber node = 0;  // that needs it
  // It is needed throughout its region's backward pass, as a replay's inputs are.
  bool for_replay = false;
  // The giver holds one reference to the storage, so the engine can tell when nobody else does.
  bool holds = false;
  // It leaves once it is idle, even if others hold it.
  bool even_if_shared = false;
  // Nobody will withdraw it: it ends when a backward pass has passed it, or at the next such hint.
  bool lapses = false;
  Route route{};
};

// A storage has lost its last hint.
struct EndedHints {
  StorageId storage;
  bool pooled;   // any of them named the program's own pool
  bool aborted;  // with its group
};

}  // namespace ebbtide
