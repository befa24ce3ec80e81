#pragma once

#include <tuple>

#include "simulator/core/driver.h"

namespace ebbtide::sim {

// Caches, rounds, splits and merges device memory by the rules of torch's CUDA allocator.
class CachingAllocator {
 public:
  explicit CachingAllocator(Driver& driver) : driver_(driver) {}

  void* allocate(size_t size, StreamId stream);
  void free(void* data);
  // Ignores an address that is not the start of an allocation.
  void record_stream(const void* data, StreamId stream);
  void empty_cache();

  double fraction() const { return fraction_; }
  void set_fraction(double fraction);
  void fail_allocation(uint64_t nth, uint64_t count);

  const MemoryStats& stats() const { return stats_; }
  void reset_peak_stats();
  void reset_accumulated_stats();

 private:
  enum class State { kFree, kAllocated, kDeferred };
  struct Block {
    std::byte* data;
    size_t size;
    // Numbered as they are made, so that no choice depends on the system's addresses.
    uint64_t segment;
    size_t segment_size;
    StreamId stream;
    bool small;
    State state = State::kFree;
    size_t requested = 0;
    std::vector<StreamId> users = {};
  };
  // In the order of best fit.
  using Key = std::tuple<StreamId, bool, size_t, uint64_t, std::byte*>;
  static Key key(const Block& b) { return {b.stream, b.small, b.size, b.segment, b.data}; }

  size_t scaled(size_t mebibytes) const { return (mebibytes << 20) / driver_.config().scale; }
  size_t cap() const;
  Block* find_free(size_t size, StreamId stream, bool small);
  Block* add_segment(size_t size, StreamId stream, bool small);
  void split(Block& block, size_t size);
  void make_free(Block& block);
  void collect_deferred();
  [[noreturn]] void refuse(size_t size, std::string_view remark);

  Driver& driver_;
  std::map<const std::byte*, Block> blocks_;
  std::set<Key> free_;
  std::vector<std::pair<Block*, Event>> deferred_;
  uint64_t next_segment_ = 0;
  double fraction_ = 1;
  uint64_t successes_left_ = 0;
  uint64_t failures_left_ = 0;
  MemoryStats stats_;
};

}  // namespace ebbtide::sim
