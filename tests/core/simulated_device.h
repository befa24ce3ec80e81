// The engine's Device, over the simulator.
#pragma once

#include <gtest/gtest.h>

#include <numeric>

#include "backends/device/device.h"
#include "base/errors.h"
#include "simulator/core/plain_allocator.h"
#include "support.h"

namespace ebbtide {

class SimulatedDevice final : public Device {
 public:
  explicit SimulatedDevice(const sim::Config& config)
      : machine(std::make_shared<sim::SharedMachine>(config)) {
    current = StreamId{0};
  }
  // A second allocator and set of copy streams in the same machine, as another device has.
  struct Beside {
    const SimulatedDevice& first;
  };
  explicit SimulatedDevice(Beside beside) : machine(beside.first.machine) {}

  // Queues a kernel that fills the bytes, or one that counts them as wrong unless they were.
  void write(os::Span bytes, std::uint64_t seed) {
    sim->launch(id(current), {.writes = {span(bytes)}, .body = [=] {
                                std::memset(bytes.data, 0, bytes.size);
                                fill(bytes, seed);
                              }});
  }
  void check(os::Span bytes, std::uint64_t seed) {
    sim->launch(id(current), {.reads = {span(bytes)},
                              .body = [=, this] { wrong_ += holds(bytes, seed) ? 0 : 1; }});
  }
  void expect_no_fault() {
    sim->timeline().synchronize_device(0);
    EXPECT_EQ(wrong_, 0);
    EXPECT_EQ(sim->checker().take_reports(), std::vector<std::string>());
  }
  StreamId new_stream() {
    return StreamId{static_cast<std::int64_t>(sim->timeline().create_stream())};
  }

  std::string name() const override { return "the simulated device"; }
  StreamId current_stream() const override { return current; }
  StreamId out_stream() const override { return out_; }
  StreamId in_stream() const override { return in_; }
  StreamId check_stream() const override { return check_; }
  using Device::record_event;
  DeviceEventPtr record_event(StreamId stream, Timed /*timed*/) override {
    sim::Event event = sim->timeline().record(id(stream));
    return std::make_shared<SimulatedEvent>(sim, std::move(event));
  }

  void copy_to_host(const Copy& copy, StreamId stream) override {
    sim->copy(id(stream), sim::Direction::kDeviceToHost, copy.to, copy.from, copy.size);
  }
  void copy_from_host(const Copy& copy, StreamId stream) override {
    sim->copy(id(stream), sim::Direction::kHostToDevice, copy.to, copy.from, copy.size);
  }
  void copy_within(std::span<const Copy> copies, StreamId stream) override {
    for (const Copy& copy : copies) {
      sim->copy(id(stream), sim::Direction::kDeviceToDevice, copy.to, copy.from, copy.size);
    }
  }

  void sum_rows(std::byte* from, const Rows& rows, std::byte* sums, StreamId stream) override {
    const os::Span table{from + rows.offset, (rows.count - 1) * rows.stride + rows.length};
    const auto add_up = [=] {
      for (std::int64_t row = 0; row < rows.count; ++row) {
        const auto* words = reinterpret_cast<std::uint64_t*>(table.data + row * rows.stride);
        reinterpret_cast<std::uint64_t*>(sums)[row] = std::reduce(words, words + rows.length / 8);
      }
    };
    sim->launch(id(stream),
                {.reads = {span(table)}, .writes = {span({sums, rows.count * 8})}, .body = add_up});
  }

  std::unique_ptr<Buffer> allocate(Bytes size) override {
    void* data = allocator_.allocate(size, id(current));
    if (data == nullptr)
      throw NoRoom("the simulated device is full", size, static_cast<Device*>(this));
    return std::make_unique<SimulatedBuffer>(allocator_, data);
  }
  DeviceMemory memory() const override {
    const sim::PlainAllocator::Stats stats = allocator_.stats();
    const auto bytes = [](std::size_t size) { return static_cast<Bytes>(size); };
    return {.allocated = bytes(stats.allocated),
            .reserved = bytes(stats.reserved),
            .peak_reserved = bytes(stats.peak_reserved),
            .ever_allocated = bytes(stats.ever_allocated),
            .ever_released = bytes(stats.ever_released),
            .retries = bytes(stats.retries),
            .failures = bytes(stats.failures)};
  }
  Bytes vacant() const override { return static_cast<Bytes>(sim->memory().free_bytes(0)); }
  void empty_cache() override { allocator_.empty_cache(); }
  std::shared_ptr<SlabSource> pinned_memory() override { return std::make_shared<Slabs>(sim); }

  const std::shared_ptr<sim::SharedMachine> machine;
  sim::SharedMachine& sim = *machine;
  static inline thread_local StreamId current{0};

 private:
  static sim::StreamId id(StreamId stream) { return static_cast<sim::StreamId>(stream.id); }
  static sim::Span span(os::Span bytes) { return {bytes.data, static_cast<size_t>(bytes.size)}; }

  struct SimulatedEvent final : DeviceEvent {
    SimulatedEvent(sim::SharedMachine& owner, sim::Event recorded)
        : device(owner), event(std::move(recorded)) {}

    bool reached() const override { return device->timeline().query(event); }
    void block(StreamId stream) const override { device->timeline().wait(id(stream), event); }
    void synchronize() const override { device->timeline().synchronize(event); }
    Seconds since(const DeviceEvent& earlier) const override {
      EXPECT_TRUE(reached() && earlier.reached()) << "CUDA would fail with cudaErrorNotReady";
      return event.time - static_cast<const SimulatedEvent&>(earlier).event.time;
    }

    sim::SharedMachine& device;
    sim::Event event;
  };

  struct SimulatedBuffer final : Buffer {
    SimulatedBuffer(sim::PlainAllocator& owner, void* allocated)
        : allocator(owner), bytes(allocated) {}
    ~SimulatedBuffer() override { allocator.free(bytes); }

    std::byte* data() const override { return static_cast<std::byte*>(bytes); }
    void share_with(StreamId stream) override { allocator.record_stream(bytes, id(stream)); }

    sim::PlainAllocator& allocator;
    void* bytes;
  };

  struct Slabs final : SlabSource {
    explicit Slabs(sim::SharedMachine& owner) : device(owner) {}

    std::shared_ptr<std::byte> pin(Bytes size) override {
      std::byte* pinned = device->malloc(sim::Space::kPinned, 0, size);
      return {pinned, [&owner = device, size](std::byte* data) {
                // Not every back end's free waits for the device.
                owner->host_access(span({data, size}), sim::Access::kWrite);
                owner->free(data);
              }};
    }

    sim::SharedMachine& device;
  };

  sim::PlainAllocator allocator_{sim};
  const StreamId out_ = new_stream();
  const StreamId in_ = new_stream();
  const StreamId check_ = new_stream();
  std::atomic<int> wrong_ = 0;
};

}  // namespace ebbtide
