// A simulated accelerator, harsher than a real one: work runs as late as its ordering allows,
// memory is finite and poisoned, and every pair of unordered accesses is reported.
#pragma once

#include <mutex>

#include "simulator/core/caching_allocator.h"
#include "simulator/core/pinned_allocator.h"

namespace ebbtide::sim {

// Thread-safe. Nothing blocks: a wait runs the work that it waits for. Work that is still queued
// when the device dies is dropped.
class Device {
 public:
  explicit Device(const Config& config = {}) : driver_(config) {}

  // Finishes all work, empties the caches, and resets the time, counters, statistics, cap and
  // faults. Streams, live allocations and unread races stay.
  void configure(const Config& config);
  Config config() const;

  // No stream, the default one included, is implicitly ordered with another.
  StreamId create_stream();
  Event record(StreamId stream);
  void wait(StreamId stream, const Event& event);
  // A true answer orders the host after the work, as a wait does.
  bool query(const Event& event);
  bool query(StreamId stream) { return query(record(stream)); }
  void synchronize(const Event& event);
  void synchronize(StreamId stream) { synchronize(record(stream)); }
  void synchronize();
  static double elapsed(const Event& start, const Event& end) { return end.time - start.time; }

  void launch(StreamId stream, Kernel kernel);
  // With pageable memory, a copy to the device is staged at once and one to the host blocks.
  void copy(StreamId stream, Direction direction, void* to, const void* from, size_t size,
            Blocking blocking = Blocking::kNo);
  // Runs what the stream's next kernel is ordered after, without the host learning of it. The
  // caller may then do that kernel's work itself, outside the lock, and launch it with no body.
  void catch_up(StreamId stream);
  // Declares that the host touches pinned memory now. Pageable memory is ignored.
  void host_access(Span span, Access access);

  // Throws OutOfMemory. The block belongs to `stream`: at the free, every use on another stream
  // must be ordered before that stream's next work, or that other stream be recorded.
  void* allocate(size_t size, StreamId stream = kDefaultStream);
  void free(void* data);
  void record_stream(const void* data, StreamId stream);
  void empty_cache();
  // Caps the reserved bytes at this share of the capacity.
  void set_memory_fraction(double fraction);
  double memory_fraction() const;
  MemoryInfo memory_info() const;
  MemoryStats memory_stats() const;
  void reset_peak_stats();
  void reset_accumulated_stats();

  // Throws PinningFailed.
  void* allocate_pinned(size_t size);
  void free_pinned(void* data);
  bool record_pinned(const void* data, StreamId stream);
  void empty_pinned_cache();

  Space space_of(Span span) const;
  // Whether one live allocation, device or pinned, holds all of the span.
  bool is_allocated(Span span);

  // Another process takes up to `bytes` of what is free. Returns how much.
  size_t take_memory(size_t bytes);
  void give_back_memory();
  // `count` calls of allocate fail, from the nth from now (1 is the next), cached or not. 0
  // cancels.
  void fail_allocation(uint64_t nth, uint64_t count = 1);
  // Pinning fails if more than `bytes` would then be held from the system.
  void fail_pinning_after(size_t bytes);

  // The host's virtual time, in seconds.
  double now() const;
  void advance(double seconds);
  Counters counters() const;
  // Returns the reports and forgets them.
  std::vector<std::string> races();

 private:
  mutable std::mutex mutex_;
  Driver driver_;
  CachingAllocator allocator_{driver_};
  PinnedAllocator pinned_{driver_};
};

}  // namespace ebbtide::sim
