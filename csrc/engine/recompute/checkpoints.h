#pragma once

#include "engine/recompute/recipes.h"

namespace ebbtide {

// Activations that outlive their tensors, because replays would otherwise have no place to start.
//
// Autograd need not save a running sum such as a residual stream: a norm saves a float32 copy of
// it. Rebuilding that copy would then take every layer before it. So every other value of such a
// sum stays for as long as a tensor that was made from it lives. It is traced, swapped and dropped
// like any other activation. The rule goes by the graph alone, so each step keeps the same ones.
//
// Not thread-safe: the engine's lock covers it.
class Checkpoints {
 public:
  // For a storage whose tensor has died. Returns whether it stays.
  bool try_keep(Storage& storage);
  // These two return the checkpoints that must now be freed as their tensors were.
  // `dying` is about to be.
  std::vector<StorageId> release_inputs_of(const Storage& dying);
  std::vector<StorageId> release_all();

 private:
  void release(Storage& storage, std::vector<StorageId>& released);

  std::unordered_set<Storage*> kept_;
};

}  // namespace ebbtide
