#pragma once

#include <array>
#include <map>
#include <optional>

#include "simulator/core/types.h"

namespace ebbtide::sim {

enum class Space { kDevice, kPinned, kUnknown };

struct Mapping {
  Span span;
  Space space = Space::kUnknown;
  int device = 0;
  // If not, the program brought the pages and keeps them.
  bool owned = true;
};

// The addresses behind device and pinned memory, and how much of each is in use. A page costs
// nothing until it is touched.
class Memory {
 public:
  Memory(const Config& config, Counters& counters) : config_(config), counters_(counters) {}
  Memory(const Memory&) = delete;
  Memory& operator=(const Memory&) = delete;
  ~Memory();

  // Counts bytes as in use. False if there is no room.
  bool charge(Space space, int device, size_t size);
  void refund(Space space, int device, size_t size);
  size_t free_bytes(int device) const;

  // Addresses only. Null if the system refuses.
  std::byte* map(Space space, int device, size_t size);
  void adopt_pinned(Span span);
  void unmap(const void* data);
  // Its space is kUnknown unless one mapping holds all of the span.
  Mapping find(Span span) const;

  // Another process takes up to `bytes` of what is free on the device. Returns how much.
  size_t take(size_t bytes, int device = 0);
  void give_back() { taken_bytes_ = {}; }
  // Strikes requests for the device's memory.
  void inject(Fault fault, int device = 0) { faults_[device] = fault; }
  // Pinning fails if more than `bytes` would then be held from the system.
  void fail_pinning_after(size_t bytes) { pinning_limit_ = bytes; }
  void clear_faults();

 private:
  const Config& config_;
  Counters& counters_;
  std::map<uintptr_t, Mapping> mappings_;
  std::array<size_t, kMostDevices> device_bytes_{};
  std::array<size_t, kMostDevices> taken_bytes_{};
  std::array<Fault, kMostDevices> faults_{};
  std::optional<size_t> pinning_limit_;
};

}  // namespace ebbtide::sim
