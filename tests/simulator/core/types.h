// The words of the simulated machine: what configures it, what it takes and what it counts.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <stdexcept>
#include <string_view>
#include <vector>

#include "simulator/core/kernel_time.h"

namespace ebbtide::sim {

// When queued work runs, and when a query admits that it has.
enum class Schedule {
  kEager,   // at once
  kLatest,  // only when a synchronisation forces it
  kRandom,  // in seeded bursts
  kTimed,   // as kLatest, but a query is true once the host's virtual time has passed the work
};

struct Speeds {
  double link_bandwidth = 10e9;    // bytes a second, in each direction
  double link_latency = 5e-6;      // seconds a copy
  double pinning_bandwidth = 2e9;  // bytes a second
  double launch_cost = 5e-6;       // seconds a kernel or copy, on the host
  double query_cost = 1e-6;        // seconds a query, on the host, so that polling ends
};

inline constexpr int kMostDevices = 8;

// _controls.py repeats this layout, and that of Counters.
struct Config {
  int devices = 1;
  Card card = Card::kH100;
  // What each device has in all, and how much of that this process can get.
  size_t total = size_t{1} << 30;
  size_t capacity = size_t{1} << 30;
  // How much can be pinned.
  size_t host_memory = size_t{64} << 30;
  Schedule schedule = Schedule::kLatest;
  uint64_t seed = 0;
  // Large allocations hold tags in place of bytes.
  bool hollow = false;
  // Whether the processor time of the calling threads moves the clock. If not, runs repeat exactly.
  bool counts_host_time = false;
  Speeds speeds = {};
};

// In hollow mode, allocations up to this size still hold bytes: libraries branch on their values.
inline constexpr size_t kLargestWithBytes = size_t{1} << 20;

// The first ones are the devices' default streams.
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
  std::byte* bytes() const { return static_cast<std::byte*>(const_cast<void*>(data)); }
  Span part(size_t offset, size_t length) const { return {bytes() + offset, length}; }
};

struct Kernel {
  std::string_view name = "kernel";
  // Device or pinned memory.
  std::vector<Span> reads = {};
  std::vector<Span> writes = {};
  double seconds = 0;
  // Runs on any thread, under the machine's lock: it must not call the machine.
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
  // Convolutions that found no room for their workspace.
  uint64_t workspace_failures = 0;
};

// Strikes `count` times, from the nth chance on. 1 is the next, and 0 is never.
class Fault {
 public:
  Fault() = default;
  Fault(uint64_t nth, uint64_t count) : spared_(nth - 1), left_(nth == 0 ? 0 : count) {}

  bool strikes() {
    if (left_ == 0) return false;
    const bool spared = spared_ > 0;
    --(spared ? spared_ : left_);
    return !spared;
  }

 private:
  uint64_t spared_ = 0;
  uint64_t left_ = 0;
};

class CopyFailed : public std::runtime_error {
 public:
  CopyFailed() : std::runtime_error("a copy failed. This failure was injected.") {}
};

}  // namespace ebbtide::sim
