#pragma once

#include <map>

#include "simulator/core/shared_machine.h"

namespace ebbtide::sim {

// The least that an allocator must do for the engine, for where torch's CUDA allocator can't run:
// the core's tests and the PrivateUse1 front. It keeps a freed block for a request of the same size
// on the same stream, and never splits or merges. Thread-safe.
class PlainAllocator {
 public:
  struct Stats {
    size_t allocated = 0;
    size_t peak_allocated = 0;
    size_t ever_allocated = 0;
    size_t reserved = 0;
    size_t peak_reserved = 0;
    size_t ever_released = 0;
    size_t retries = 0;
    size_t failures = 0;
  };

  explicit PlainAllocator(SharedMachine& shared) : machine_(shared) {}

  // On the stream's device. Null if there is no room. At the free, every use on another stream must
  // be ordered before `stream`'s next work, or that other stream be recorded.
  void* allocate(size_t size, StreamId stream = kDefaultStream);
  void free(void* data);
  void record_stream(const void* data, StreamId stream);
  void empty_cache();

  // Caps the reserved bytes.
  void set_cap(size_t bytes);
  Stats stats() const;
  void reset_peaks();

 private:
  struct Block {
    Span span;
    StreamId stream;
    std::vector<StreamId> users = {};
  };

  void* reserve(size_t size, StreamId stream);
  void release_cache();

  SharedMachine& machine_;
  // Taken before the machine's.
  mutable std::mutex mutex_;
  std::map<const void*, Block> live_;
  std::multimap<std::pair<StreamId, size_t>, void*> cached_;
  size_t cap_ = SIZE_MAX;
  Stats stats_;
};

}  // namespace ebbtide::sim
