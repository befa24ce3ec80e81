#pragma once

#include <unordered_map>

#include "engine/hints/swap_hint.h"
#include "engine/recompute/recipes.h"

namespace ebbtide {

// What differs between RAM and an accelerator. A back end brings storages to the engine in its own
// way, owns their blocks, and gives each session a Budget and a Tier.
//
// The engine calls these under its lock. Those that take an operation may release it for a while.
class Backend {
 public:
  // An operator, in the order of the calls.

  // For an operand that is not a storage yet. `whole` says that an operator will read all of it.
  virtual Storage* adopt(const Operand& /*operand*/, bool /*whole*/) { return nullptr; }
  // Makes room for the pinned storages, `extra` bytes and the operands that are not managed, or
  // throws BudgetError. Then it starts the loads.
  virtual void reserve_and_load(Operation& operation, Bytes extra,
                                std::span<const Operand> unmanaged) = 0;
  // The storage has arrived, and the kernel is about to use it.
  virtual void prepare(Storage& storage, const Operation& operation, bool writes) = 0;
  // The kernel has returned, and its storages are still pinned.
  virtual void finish(const Operation& operation) noexcept = 0;
  // Some storages may no longer be in use.
  virtual void after_unpinning() {}
  virtual void after_step() = 0;

  // A storage.

  // Destroys its block. Returns whether the framework must then free its memory.
  virtual bool on_free(Storage& storage) = 0;
  // It has lost its last hint, and lives on.
  virtual void on_hints_ended(Storage& /*storage*/, const EndedHints& /*how*/) noexcept {}

  // Recomputing.

  // A new resident storage with the bytes of a version that is present.
  virtual Storage& copy(Operation* operation, const Version& version) = 0;
  // Takes a digest of the bytes, and frees them.
  virtual void drop(Storage& storage) = 0;
  // Calls Recomputer::rebuild, on a thread and with retries that suit the back end.
  virtual void rebuild(Operation& asker, Versions targets) = 0;
  // Moves a replay's pinned result into the dropped storage's block, unless its digest differs. A
  // deferred storage has none. If that cannot be told yet, it returns true, and reports a mismatch
  // through Engine::fail_later.
  virtual bool refill(Operation& replay, Storage& dropped, Storage& result) = 0;
  // Recipes rely on its bytes from now on. Returns false if they could change unseen.
  virtual bool watch(Storage& /*storage*/) { return true; }
  virtual bool watching_takes_time() const { return false; }
  // Of all these bytes in the top tier, for a proof. It waits for them, and may release the lock.
  virtual Hash digest(Operation& operation, os::Span bytes) = 0;
  // Where the places of resident storages matter: moves them out of the way, and returns true.
  virtual bool compact() { return false; }

  // Chains.

  // A new storage that is dropped, and has never had bytes. Null if there can be no more.
  virtual Storage* reserve(Bytes size) = 0;
  // A deferred result will be computed from its bytes as they are now.
  virtual void on_new_leaf(Storage& /*storage*/) {}
  // Of a pinned storage.
  virtual std::byte* address_of(const Storage& storage) = 0;
  // Copies a part of a resident or swapped storage into the top tier.
  virtual void read(const Storage& storage, Bytes offset, os::Span to) = 0;

 protected:
  ~Backend() = default;
};

// Owns a back end's blocks, and finds a storage's without a cast.
template <typename Concrete>
class BlockMap {
 public:
  Concrete& of(const Storage& storage) const { return *blocks_.at(storage.block); }
  // Call it before the block gets a storage, which must never outlive it.
  Concrete& add(std::unique_ptr<Concrete> block) {
    const Block* key = block.get();
    return *(blocks_[key] = std::move(block));
  }
  void remove(const Storage& storage) { blocks_.erase(storage.block); }

 private:
  std::unordered_map<const Block*, std::unique_ptr<Concrete>> blocks_;
};

}  // namespace ebbtide
