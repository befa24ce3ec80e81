// The words of the simulated accelerator: what configures it, what it takes and what it counts.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <stdexcept>
#include <string_view>
#include <vector>

namespace ebbtide::sim {

// When queued work runs, and when a query admits that it has.
enum class Schedule {
  kEager,   // at once
  kLatest,  // only when a synchronisation forces it
  kRandom,  // in seeded bursts
  kTimed,   // as kLatest, but a query is true once the host's virtual time has passed the work
};

struct Speeds {
  double flops = 1e12;
  double memory_bandwidth = 100e9;  // bytes a second
  double link_bandwidth = 10e9;     // bytes a second, in each direction
  double link_latency = 5e-6;       // seconds a copy
  double kernel_latency = 2e-6;     // seconds a kernel, on the device
  double launch_cost = 5e-6;        // seconds a kernel or copy, on the host
  double query_cost = 1e-6;         // seconds a query, on the host, so that polling ends

  double kernel_seconds(double operations, double bytes) const {
    const double computing = operations / flops;
    const double moving = bytes / memory_bandwidth;
    return (computing > moving ? computing : moving) + kernel_latency;
  }
};

struct Config {
  size_t capacity = size_t{1} << 30;
  Schedule schedule = Schedule::kLatest;
  uint64_t seed = 0;
  // Divides the caching allocator's sizes, apart from its 512-byte rounding. A power of two.
  size_t scale = 1;
  // Addresses and times only: no kernel or copy runs, and no byte is touched.
  bool hollow = false;
  Speeds speeds = {};
};

enum class StreamId : uint32_t {};
inline constexpr StreamId kDefaultStream{0};

enum class Direction { kHostToDevice, kDeviceToHost, kDeviceToDevice };
enum class Access { kRead, kWrite };
enum class Blocking { kNo, kYes };

inline constexpr int kPoison = 0xff;

struct Span {
  const void* data = nullptr;
  size_t size = 0;

  uintptr_t begin() const { return reinterpret_cast<uintptr_t>(data); }
  uintptr_t end() const { return begin() + size; }
};

struct Kernel {
  std::string_view name = "kernel";
  // Device or pinned memory.
  std::vector<Span> reads = {};
  std::vector<Span> writes = {};
  double seconds = 0;
  // Runs on any thread, under the device's lock: it must not call the device.
  std::function<void()> body = {};
};

struct Traffic {
  uint64_t copies = 0;
  uint64_t bytes = 0;
};

struct Counters {
  // Calls that may block, whether or not they had to, except on threads named "ebbtide-*".
  uint64_t host_waits = 0;
  uint64_t kernels = 0;
  Traffic host_to_device;
  Traffic device_to_host;
  Traffic device_to_device;
  // Requests that reached the driver, past the caches.
  uint64_t device_mallocs = 0;
  uint64_t device_frees = 0;
  uint64_t pinned_mallocs = 0;
  // Held from the system, cached blocks included.
  uint64_t pinned_bytes = 0;
  uint64_t peak_pinned_bytes = 0;
};

struct Gauge {
  size_t current = 0;
  size_t peak = 0;
  size_t added = 0;
  size_t removed = 0;

  void add(size_t amount) {
    current += amount;
    added += amount;
    if (current > peak) peak = current;
  }
  void remove(size_t amount) {
    current -= amount;
    removed += amount;
  }
};

struct MemoryStats {
  Gauge allocations;
  Gauge segments;
  Gauge requested_bytes;
  Gauge allocated_bytes;
  // Also counts freed blocks that wait for a recorded stream.
  Gauge active_bytes;
  Gauge reserved_bytes;
  Gauge small_reserved_bytes;
  uint64_t num_alloc_retries = 0;
  uint64_t num_ooms = 0;
};

struct MemoryInfo {
  size_t free = 0;
  size_t total = 0;
};

class OutOfMemory : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

class PinningFailed : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

}  // namespace ebbtide::sim
