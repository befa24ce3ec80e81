#pragma once

#include "simulator/core/driver.h"

namespace ebbtide::sim {

// Rounds pinned memory up to powers of two and caches it, as torch's host allocator does.
class PinnedAllocator {
 public:
  explicit PinnedAllocator(Driver& driver) : driver_(driver) {}

  void* allocate(size_t size);
  void free(void* data);
  // Keeps the block from reuse until the stream has passed its free. False for an address that is
  // not the start of an allocation: nothing protects a part of a slab.
  bool record_stream(const void* data, StreamId stream);
  void empty_cache();

 private:
  struct Block {
    size_t requested;
    std::vector<StreamId> users;
  };
  struct Cached {
    std::byte* data;
    Event reusable;
  };

  Driver& driver_;
  std::map<const void*, Block> allocated_;
  std::multimap<size_t, Cached> cached_;
};

}  // namespace ebbtide::sim
