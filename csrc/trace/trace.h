#pragma once

#include <limits>
#include <optional>
#include <string_view>
#include <vector>

#include "base/units.h"

namespace ebbtide {

using OpIndex = int;
using SlotIndex = int;
using Hash = std::uint64_t;

inline constexpr OpIndex kBeforeStep = -1;
inline constexpr OpIndex kAfterStep = std::numeric_limits<OpIndex>::max();

constexpr Hash mix(Hash seed, Hash value) {
  const Hash sum = (seed ^ value) * 0x9e3779b97f4a7c15 + 1;
  return sum ^ (sum >> 29U);
}

// What the program wants for a storage between the forward and the backward pass. Of several
// policies, the last in this list holds.
enum class SavePolicy { kNone, kPreferKeep, kSwap, kKeep };

// What a trace knows of a storage.
struct StorageFacts {
  StorageId id = StorageId::kNone;
  Bytes size = 0;
  std::int64_t born = 0;  // on the recorder's clock
  // Shared by the storages that play one part in successive steps, such as a weight's gradients.
  Hash lineage = 0;
};

// A storage's role in a step. It takes memory during the operators in [born, end).
struct Slot {
  StorageFacts storage;  // the one that had the role when the step was recorded
  OpIndex born = kBeforeStep;
  OpIndex end = kAfterStep;
  bool plannable = true;   // false if it is also used where the trace cannot see
  bool droppable = false;  // an activation whose address nobody has
  SavePolicy policy = SavePolicy::kNone;

  Bytes size() const { return storage.size; }
  bool carried() const { return born == kBeforeStep; }
  bool wanted() const {
    return policy == SavePolicy::kKeep || policy == SavePolicy::kPreferKeep;
  }  // resident
  bool survives() const { return end == kAfterStep; }
};

struct Use {
  SlotIndex slot = 0;
  bool writes = false;
  bool overwrites = false;  // all of an argument, so that a replay needs none of it
};

// Only operators that touch a large storage are recorded.
struct Op {
  std::string_view name;
  Hash signature = 0;     // the operator and its number of arguments, but not their sizes
  Hash prefix = 0;        // of all signatures up to and including this one
  std::vector<Use> uses;  // the arguments, then the storages that it creates
  int arguments = 0;
  Seconds seconds = 0;  // from the end of the operator before, without stalls
  Bytes scratch = 0;    // allocated inside it at its peak, beyond the storages that it creates
  Bytes fixed = 0;      // resident storages that have no slot, because they cannot be moved
  std::optional<Seconds> replay_seconds{};  // empty if it cannot be run again
  std::optional<double> io{};  // the mean number of reads and writes under way beside it, if known
  // Not 0 if it ran whole, and could run in blocks. Calls with the same key are deferred alike.
  Hash row_key = 0;
  bool in_blocks = false;  // it is the last of a chain, and its arguments are that chain's leaves

  Bytes replay_scratch = 0;  // like `scratch`, for the replays that were folded into it
};

// Operators [from, to) that a slot spends dropped.
struct Hole {
  SlotIndex slot = 0;
  OpIndex from = 0;
  OpIndex to = 0;
};

struct Trace {
  std::vector<Op> ops;
  std::vector<Slot> slots;
  std::vector<Hole> holes{};  // only where replays were folded in

  OpIndex size() const { return static_cast<OpIndex>(ops.size()); }
  int count(SavePolicy policy) const;  // of its slots
  // Equal for steps that run the same operators, whatever their sizes.
  Hash structure() const { return ops.empty() ? 0 : ops.back().prefix; }
};

// What planning, simulating and matching each need to look up in a trace.
struct TraceIndex {
  explicit TraceIndex(const Trace& trace);

  // The first use of the slot at or after `op`, or kAfterStep.
  OpIndex next_use(SlotIndex slot, OpIndex op) const;
  Bytes peak() const;

  std::vector<std::vector<OpIndex>> uses;  // for each slot, ascending
  std::vector<Seconds> start;              // for each operator, and the end of the step
  std::vector<Bytes> demand;               // at each operator's peak, if nothing is swapped
  std::vector<Bytes> growth;               // what each operator allocates
};

}  // namespace ebbtide
