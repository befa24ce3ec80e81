// The engine's Device, over the simulator.
#pragma once

#include <gtest/gtest.h>

#include "base/errors.h"
#include "device/device.h"
#include "simulator/core/device.h"
#include "support.h"

namespace ebbtide {

class SimulatedDevice final : public Device {
 public:
  explicit SimulatedDevice(const sim::Config& config) : sim(config) { current = StreamId{0}; }

  // Queues a kernel that fills the bytes, or one that counts them as wrong unless they were.
  void write(os::Span bytes, std::uint64_t seed) {
    sim.launch(id(current), {.writes = {span(bytes)}, .body = [=] { fill(bytes, seed); }});
  }
  void check(os::Span bytes, std::uint64_t seed) {
    sim.launch(id(current), {.reads = {span(bytes)},
                             .body = [=, this] { wrong_ += holds(bytes, seed) ? 0 : 1; }});
  }
  void expect_no_fault() {
    sim.synchronize();
    EXPECT_EQ(wrong_, 0);
    EXPECT_EQ(sim.races(), std::vector<std::string>());
  }
  StreamId new_stream() { return StreamId{static_cast<std::int64_t>(sim.create_stream())}; }

  StreamId current_stream() const override { return current; }
  StreamId out_stream() const override { return out_; }
  StreamId in_stream() const override { return in_; }
  using Device::mark;
  MarkPtr mark(StreamId stream, Timed /*timed*/) override {
    return std::make_shared<SimulatedMark>(sim, sim.record(id(stream)));
  }

  void copy_to_host(const Copy& copy, StreamId stream) override {
    sim.copy(id(stream), sim::Direction::kDeviceToHost, copy.to, copy.from, copy.size);
  }
  void copy_from_host(const Copy& copy, StreamId stream) override {
    sim.copy(id(stream), sim::Direction::kHostToDevice, copy.to, copy.from, copy.size);
  }
  void copy_within(std::span<const Copy> copies, StreamId stream) override {
    for (const Copy& copy : copies) {
      sim.copy(id(stream), sim::Direction::kDeviceToDevice, copy.to, copy.from, copy.size);
    }
  }

  std::unique_ptr<Buffer> allocate(Bytes size) override {
    try {
      return std::make_unique<SimulatedBuffer>(sim, sim.allocate(size, id(current)));
    } catch (const sim::OutOfMemory& error) {
      throw NoRoom(error.what(), size);
    }
  }
  DeviceMemory memory() const override {
    const sim::MemoryStats stats = sim.memory_stats();
    const auto bytes = [](std::size_t size) { return static_cast<Bytes>(size); };
    return {.allocated = bytes(stats.allocated_bytes.current),
            .reserved = bytes(stats.reserved_bytes.current),
            .small_reserved = bytes(stats.small_reserved_bytes.current),
            .peak_reserved = bytes(stats.reserved_bytes.peak),
            .ever_allocated = bytes(stats.allocated_bytes.added),
            .ever_released = bytes(stats.reserved_bytes.removed),
            .retries = bytes(stats.num_alloc_retries),
            .failures = bytes(stats.num_ooms)};
  }
  Bytes vacant() const override { return static_cast<Bytes>(sim.memory_info().free); }
  void empty_cache() override { sim.empty_cache(); }
  std::shared_ptr<SlabSource> pinned_memory() override { return std::make_shared<Slabs>(sim); }

  sim::Device sim;
  static inline thread_local StreamId current{0};

 private:
  static sim::StreamId id(StreamId stream) { return static_cast<sim::StreamId>(stream); }
  static sim::Span span(os::Span bytes) { return {bytes.data, static_cast<size_t>(bytes.size)}; }

  struct SimulatedMark final : Mark {
    SimulatedMark(sim::Device& owner, sim::Event recorded)
        : device(owner), event(std::move(recorded)) {}

    bool reached() const override { return device.query(event); }
    void stall(StreamId stream) const override { device.wait(id(stream), event); }
    void synchronize() const override { device.synchronize(event); }
    Seconds since(const Mark& earlier) const override {
      EXPECT_TRUE(reached() && earlier.reached()) << "CUDA would fail with cudaErrorNotReady";
      return sim::Device::elapsed(static_cast<const SimulatedMark&>(earlier).event, event);
    }

    sim::Device& device;
    sim::Event event;
  };

  struct SimulatedBuffer final : Buffer {
    SimulatedBuffer(sim::Device& owner, void* allocated) : device(owner), bytes(allocated) {}
    ~SimulatedBuffer() override { device.free(bytes); }

    std::byte* data() const override { return static_cast<std::byte*>(bytes); }
    void share_with(StreamId stream) override { device.record_stream(bytes, id(stream)); }

    sim::Device& device;
    void* bytes;
  };

  struct Slabs final : SlabSource {
    explicit Slabs(sim::Device& owner) : device(owner) {}

    std::shared_ptr<std::byte> pin(Bytes size) override {
      return {static_cast<std::byte*>(device.allocate_pinned(size)),
              [&owner = device](std::byte* data) { owner.free_pinned(data); }};
    }

    sim::Device& device;
  };

  const StreamId out_ = new_stream();
  const StreamId in_ = new_stream();
  std::atomic<int> wrong_ = 0;
};

}  // namespace ebbtide
