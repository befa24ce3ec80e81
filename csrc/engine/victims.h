#pragma once

#include "engine/steps/step_tracker.h"
#include "engine/tier.h"

namespace ebbtide {

bool can_drop(const Storage& storage);

// The storages that could be evicted outside any plan, in the order of Dynamic Tensor
// Rematerialization: by what evicting each would cost, over its size and how long it stays idle.
// Each goes the cheaper way. With no trace to go by, a storage is taken to stay idle for as long as
// it has been, which suits a backward pass: it returns to the oldest activations last.
class Victims {
 public:
  struct Victim {
    Storage* storage = nullptr;
    std::int64_t distance = 0;  // in operators, to its next use or a guess at it
    bool drop = false;
    double price = 0;
  };

  // Only those that are farther than `nearest`, and no larger than `largest`.
  Victims(StorageTable& storages, const StepTracker& tracker, const Tier& tier,
          std::int64_t nearest = -1, Bytes largest = kUnlimited);

  // The most that evicting them could free.
  Bytes total() const { return total_; }
  std::optional<Victim> next();

 private:
  enum class Search { kNone, kNeighbours };
  std::optional<Victim> priced(Storage& storage, std::int64_t distance, Search search) const;

  const StorageTable& storages_;
  const Tier::Capacity capacity_;
  const Machine machine_;
  const Bytes below_at_first_;
  std::vector<Victim> heap_;
  Bytes total_ = 0;
};

}  // namespace ebbtide
