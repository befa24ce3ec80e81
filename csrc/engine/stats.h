#pragma once

#include <map>
#include <optional>
#include <set>
#include <string>

#include "plan/simulator.h"

namespace ebbtide {

using BytesByReason = std::map<std::string, Bytes>;

// The reasons that more than one part of the engine knows.
inline constexpr const char* kForeignMemory = "shared, mapped or foreign memory";
inline constexpr const char* kTooManyStorages = "too many storages";

struct Counters {
  std::int64_t steps = 0;
  std::int64_t inferred_steps = 0;  // passes of loops without gradients
  Bytes peak_bytes = 0;
  Bytes over_budget_bytes = 0;  // the budget of that moment
  Bytes swapped_out_bytes = 0;
  Bytes swapped_in_bytes = 0;
  Bytes written_bytes = 0;       // less than swapped out, where a clean copy was on disk already
  Bytes host_written_bytes = 0;  // likewise, from a device
  std::int64_t copies = 0;       // to and from the top tier
  Bytes compacted_bytes = 0;     // moved within a device
  Bytes dropped_bytes = 0;
  Bytes recomputed_bytes = 0;
  Bytes sliced_bytes = 0;      // computed in blocks, and never whole
  Seconds replay_seconds = 0;  // dropping and rebuilding
  Seconds stall_seconds = 0;
  std::int64_t demand_loads = 0;
  std::int64_t rescues = 0;
  std::int64_t revoked_addresses = 0;  // lent on a device, and taken back before the step's end
  std::int64_t plans_built = 0;
  BytesByReason unmanaged_bytes;

  // Extends these counters by the period that followed them.
  void append(const Counters& later) {
    steps += later.steps;
    inferred_steps += later.inferred_steps;
    over_budget_bytes = std::max(over_budget_bytes, later.over_budget_bytes);
    peak_bytes = std::max(peak_bytes, later.peak_bytes);
    swapped_out_bytes += later.swapped_out_bytes;
    swapped_in_bytes += later.swapped_in_bytes;
    written_bytes += later.written_bytes;
    host_written_bytes += later.host_written_bytes;
    copies += later.copies;
    compacted_bytes += later.compacted_bytes;
    dropped_bytes += later.dropped_bytes;
    recomputed_bytes += later.recomputed_bytes;
    sliced_bytes += later.sliced_bytes;
    replay_seconds += later.replay_seconds;
    stall_seconds += later.stall_seconds;
    demand_loads += later.demand_loads;
    rescues += later.rescues;
    revoked_addresses += later.revoked_addresses;
    plans_built += later.plans_built;
    unmanaged_bytes = later.unmanaged_bytes;
  }
};

struct Stats {
  Counters total;
  Counters last_step;
  Bytes resident_bytes = 0;                // of managed storages, now
  Bytes spilled_bytes = 0;                 // spill space in use, now
  Bytes host_bytes = 0;                    // held below a device, now
  Bytes pageable_bytes = 0;                // the part of that which could not be pinned
  std::optional<Prediction> prediction{};  // for the last step; its peak is the whole process's
  std::set<std::string> unproved{};
  Bytes budget_bytes = 0;
  BytesByReason overhead_bytes{};  // the parts of what is not a large storage
};

}  // namespace ebbtide
