// An accelerator, as far as the engine needs one. Nothing here waits for it, except where it says.
#pragma once

#include <atomic>
#include <map>
#include <memory>
#include <mutex>
#include <span>

#include "backends/device/host/slab_source.h"
#include "os/os.h"

namespace ebbtide {

struct StreamId {
  std::int64_t id = 0;
  int device = 0;  // its index

  auto operator<=>(const StreamId&) const = default;  // NOLINT(modernize-use-nullptr)
};

// A point in one stream's work. It may die before it is reached. Any thread may use it.
class DeviceEvent {
 public:
  virtual ~DeviceEvent() = default;

  virtual bool reached() const = 0;
  // Makes the stream's later work wait for it. The stream may be another device's.
  virtual void block(StreamId stream) const = 0;
  // Makes the calling thread wait for it.
  virtual void synchronize() const = 0;
  // Both must be timed, and reached.
  virtual Seconds since(const DeviceEvent& earlier) const = 0;
};

using DeviceEventPtr = std::shared_ptr<const DeviceEvent>;

// Memory from the device's caching allocator. Once it dies, later work on the stream that it was
// allocated on may get the same bytes.
class Buffer {
 public:
  virtual ~Buffer() = default;

  virtual std::byte* data() const = 0;
  // Keeps the allocator from reusing it before this other stream has caught up with its death.
  virtual void share_with(StreamId stream) = 0;
};

// The allocator's accounts.
struct DeviceMemory {
  Bytes allocated = 0;
  Bytes reserved = 0;
  Bytes small_reserved = 0;  // the part that serves small blocks alone
  Bytes peak_reserved = 0;
  Bytes ever_allocated = 0;
  Bytes ever_released = 0;             // to the driver
  std::int64_t large_allocations = 0;  // ever
  std::int64_t retries = 0;            // after it waited for the device and emptied its cache
  std::int64_t failures = 0;
  Bytes small_allocated = 0;
};

class Device {
 public:
  struct Copy {
    std::byte* to;
    std::byte* from;
    Bytes size;
  };
  // Equal parts of a buffer, evenly spaced. They may overlap. All sizes are multiples of 8.
  struct Rows {
    std::int64_t count = 0;
    Bytes offset = 0;  // of the first
    Bytes length = 0;
    Bytes stride = 0;
  };
  enum class Timed { kNo, kYes };

  virtual ~Device() = default;

  virtual std::string name() const = 0;  // such as "cuda:1"

  // Where the calling thread's operators go.
  virtual StreamId current_stream() const = 0;
  // The engine's own three, which never change.
  virtual StreamId out_stream() const = 0;
  virtual StreamId in_stream() const = 0;
  virtual StreamId check_stream() const = 0;  // for digests, which must not queue behind swaps
  virtual DeviceEventPtr record_event(StreamId stream, Timed timed) = 0;
  DeviceEventPtr record_event(StreamId stream) { return record_event(stream, Timed::kNo); }

  // Numbers the moments at which work is queued.
  std::uint64_t stamp() { return ++last_stamp_; }
  // An event behind all that was queued on the stream by then. It may be an earlier call's, so that
  // a wait for it need not take in the work that was queued since.
  DeviceEventPtr event_after(StreamId stream, std::uint64_t moment) {
    const std::lock_guard lock(mutex_);
    auto& [stamped, event] = last_events_[stream];
    if (stamped < moment) {
      const std::uint64_t next = stamp();
      event = record_event(stream);
      stamped = next;
    }
    return event;
  }

  virtual void copy_to_host(const Copy& copy, StreamId stream) = 0;
  virtual void copy_from_host(const Copy& copy, StreamId stream) = 0;
  // All in one launch.
  virtual void copy_within(std::span<const Copy> copies, StreamId stream) = 0;
  // Writes each row's sum of 64-bit words, modulo 2^64, in one launch. Rows of 1 MiB or more may
  // need a little scratch, and so throw NoRoom.
  virtual void sum_rows(std::byte* from, const Rows& rows, std::byte* sums, StreamId stream) = 0;

  // On the current stream. Throws NoRoom.
  virtual std::unique_ptr<Buffer> allocate(Bytes size) = 0;
  // Too slow to call for every operator.
  virtual DeviceMemory memory() const = 0;
  // What neither the allocator nor another process has taken. Slower still.
  virtual Bytes vacant() const = 0;
  // Waits for the device.
  virtual void empty_cache() = 0;
  virtual std::shared_ptr<SlabSource> pinned_memory() = 0;
  // Whether its kernels can use that memory in place, at the address that the host does.
  virtual bool maps_pinned_memory() const { return false; }

 private:
  std::atomic<std::uint64_t> last_stamp_ = 0;
  std::mutex mutex_;
  std::map<StreamId, std::pair<std::uint64_t, DeviceEventPtr>> last_events_;
};

}  // namespace ebbtide
