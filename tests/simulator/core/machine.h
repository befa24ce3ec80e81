// A simulated machine with accelerators, harsher than a real one: work runs as late as its ordering
// allows, memory is finite and poisoned, and every pair of unordered accesses is reported.
#pragma once

#include "simulator/core/memory.h"
#include "simulator/core/race_checker.h"
#include "simulator/core/tags.h"
#include "simulator/core/timeline.h"

namespace ebbtide::sim {

// What lies below a framework's allocators. It has no lock: see SharedMachine. Work that is still
// queued when it dies is dropped.
class Machine {
 public:
  explicit Machine(const Config& config = {}) : config_(config) {}

  // Finishes all work, and resets the time, counters and faults. Streams, live allocations and
  // unread races stay.
  void configure(const Config& config);
  const Config& config() const { return config_; }
  Counters& counters() { return counters_; }
  Timeline& timeline() { return timeline_; }
  Memory& memory() { return memory_; }
  Tags& tags() { return tags_; }
  RaceChecker& checker() { return checker_; }

  // No device can address another's memory, so a kernel that tries is reported. A copy may cross.
  void launch(StreamId stream, Kernel kernel);
  void fill(StreamId stream, Span span, int value);
  // With pageable memory, a copy to the device is staged at once and one to the host blocks.
  // Throws CopyFailed.
  void copy(StreamId stream, Direction direction, void* to, const void* from, size_t size,
            Blocking blocking = Blocking::kNo);
  // Gives the target the source's tags now, and returns the work that moves the real bytes.
  std::function<void()> carry(Span target, Span source);
  // Declares that the host touches pinned memory now. Pageable memory is ignored.
  void host_access(Span span, Access access);

  // Null if there is no room.
  std::byte* malloc(Space space, int device, size_t size);
  // Pins the program's own memory. False if there is no room.
  bool pin(Span span);
  // Ends either of those, after a wait for the device, as CUDA does.
  void free(const void* data);
  // Pages come to addresses that were reserved, or leave them.
  void back(Span span);
  void unback(Span span);

  // An allocator hands out a part of what it holds, or takes it back for the stream's next work.
  // Every use must be ordered before that work. The block is poisoned once they have run.
  void begin_block(Span span);
  void end_block(StreamId owner, Span span);

  // Strikes copies between the host and a device.
  void fail_copy(Fault fault) { copy_fault_ = fault; }
  // Strikes the runs of one operator, which then give wrong results.
  void corrupt(std::string_view name, Fault fault);
  bool corrupts(std::string_view name) { return name == corrupted_ && corruption_.strikes(); }
  // One operator's kernel rounds differently in some calls.
  struct Quirk {
    enum class When { kNever, kEveryOtherCall, kLargerThan, kNotAlignedTo };

    std::string name{};
    When when = When::kNever;
    size_t bytes = 0;  // of its first argument, or of that one's offset in its allocation
    uint64_t calls = 0;
  } quirk;
  // Whether every stream says that it is capturing a graph.
  bool capturing = false;

 private:
  void enqueue(StreamId stream, Engine engine, Kernel kernel);
  void check_label(StreamId stream, std::string_view name, Span span, bool on_device);
  void check_device(StreamId stream, std::string_view name, Span span);
  int device_at(const void* data) const { return memory_.find({data, 1}).device; }
  Space space_at(const void* data) const { return memory_.find({data, 1}).space; }
  bool holds_bytes(size_t size) const { return !config_.hollow || size <= kLargestWithBytes; }
  void count_pinning(Span span);

  Config config_;
  Counters counters_;
  Timeline timeline_{config_, counters_};
  Memory memory_{config_, counters_};
  Tags tags_;
  RaceChecker checker_;
  Fault copy_fault_;
  std::string corrupted_;
  Fault corruption_;
};

}  // namespace ebbtide::sim
