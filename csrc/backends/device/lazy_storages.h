#pragma once

#include "backends/device/device_context.h"

namespace ebbtide {

// Storages that take no device memory until an operator uses them: tensors in swapped memory, which
// leave again after each use, and huge results of `empty`. The engine's lock covers it.
class LazyStorages {
 public:
  // It is called once with the storage's bytes, under the lock.
  using Initializer = std::function<void(std::byte*)>;

  explicit LazyStorages(DeviceContext& context) : context_(context) {}

  void initialize_at_first_use(const Storage& storage, Initializer initializer) {
    if (initializer) initializers_.emplace(storage.id(), std::move(initializer));
  }
  void initialize_if_due(const Storage& storage);
  void forget(const Storage& storage) { initializers_.erase(storage.id()); }

  // Moves the operation's tensors in swapped memory that are larger than this to where its kernel
  // can use them in place, for good, if the device allows. Returns whether there were any.
  bool use_in_place(const Operation& operation, Bytes larger_than);
  // The operation is about to load its storages.
  void note_loads(const Operation& operation);
  // Swaps out the tensors in swapped memory that nothing uses any more.
  void send_back_idle();

 private:
  void move_to_mapped_memory(Storage& storage);

  DeviceContext& context_;
  std::unordered_map<StorageId, Initializer> initializers_;
  std::vector<StorageId> loaded_;  // of those in swapped memory
};

}  // namespace ebbtide
