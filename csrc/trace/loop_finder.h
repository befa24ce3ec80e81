#pragma once

#include <optional>
#include <span>
#include <unordered_map>

#include "trace/trace.h"

namespace ebbtide {

// Finds where a loop without gradients repeats, as generation does for each token.
//
// Layers run the same operators too, so it goes by the weights: a loop reads storages that are
// older than its last pass, and that the same kind of operator read in that pass. One of them
// becomes the anchor, and each later read of it begins a pass.
class LoopFinder {
 public:
  struct Call {
    std::int64_t time = 0;  // on the recorder's clock, with this operator counted
    Hash kind = 0;
    // Cutting a training step would spoil its plan, so that takes more evidence.
    bool in_training = false;
  };

  // For each argument of an operator. Returns whether a pass begins at that operator.
  bool add(const Call& call, const StorageFacts& storage, bool writes);
  void forget(StorageId storage);

 private:
  struct Uses {
    std::int64_t last = 0;
    std::int64_t before = 0;
    Hash kind = 0;  // of the last
  };
  // What may be a pass, from a second read of `first` on.
  struct Pass {
    StorageId first = StorageId::kNone;
    std::int64_t since = 0;  // when the pass before it began
    std::int64_t start = 0;
    int repeats = 1;         // this is the first, second... repetition
    int weights = 1;         // that the pass before read too
    int strangers = 0;       // old storages that it did not use
    bool is_shared = false;  // `first` has come again after other weights, as a mask does
    int inner = 0;           // reads in a row that repeat within this pass
  };

  bool begin_next_pass(const Call& call);
  bool try_anchor(const Call& call, StorageId storage);

  std::unordered_map<StorageId, Uses> uses_;
  std::optional<Pass> pass_;
  StorageId anchor_ = StorageId::kNone;
  std::int64_t anchor_read_ = 0;
};

}  // namespace ebbtide
