#pragma once

#include "engine/operation.h"
#include "engine/storage_table.h"

namespace ebbtide {

// An operation pins the storages that it uses, so that they stay resident until it ends. It holds
// them by id, since any of them may be freed while the lock is released.

template <typename Function>
void for_each_pinned(const StorageTable& storages, const Operation& operation, Function function) {
  for (const Pin& pin : operation.pinned) {
    if (Storage* storage = storages.find(pin.storage)) function(*storage);
  }
}

inline void pin_argument(Operation& operation, Storage& storage) {
  if (storage.pins > 0 && operation.pins(storage)) return;
  operation.pinned.push_back(
      {.storage = storage.id(), .met_writer = storage.writers > 0, .known_writes = storage.writes});
  if (storage.unmovable == UnmovableReason::kNone) operation.argument_bytes += storage.size();
  storage.pin();
}

inline void pin_result(Operation& operation, Storage& storage) {
  operation.pinned.push_back({.storage = storage.id(), .allocated = true});
  storage.pin();
}

// What its swapped storages will take once they are loaded.
inline Bytes bytes_to_load(const StorageTable& storages, const Operation& operation) {
  Bytes size = 0;
  for_each_pinned(storages, operation, [&](const Storage& storage) {
    if (storage.must_load()) size += storage.size();
  });
  return size;
}

// Lets an operation's storages be swapped, but not dropped, while it waits. It does nothing while
// the operation's kernel holds their addresses.
class LiftedPins {
 public:
  LiftedPins(const StorageTable& storages, const Operation& operation)
      : storages_(storages), operation_(operation), lifted_(!operation.in_kernel) {
    if (!lifted_) return;
    for_each_pinned(storages_, operation_, [](Storage& storage) {
      ++storage.awaited;
      storage.unpin();
    });
  }
  LiftedPins(const LiftedPins&) = delete;
  LiftedPins& operator=(const LiftedPins&) = delete;
  ~LiftedPins() {
    if (!lifted_) return;
    for_each_pinned(storages_, operation_, [](Storage& storage) {
      storage.pin();
      --storage.awaited;
    });
  }

 private:
  const StorageTable& storages_;
  const Operation& operation_;
  const bool lifted_;
};

}  // namespace ebbtide
