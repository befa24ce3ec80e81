// `make test-mutants` checks that these fail without any one of the checker's waits.
#include "backends/device/replay_checker.h"

#include "simulated_device.h"

namespace ebbtide {
namespace {

// Queues a kernel that defines every byte, and then changes the one at `wrong`, if there is one.
void compute(SimulatedDevice& device, os::Span bytes, std::uint64_t seed, Bytes wrong = -1) {
  const auto body = [=] {
    std::memset(bytes.data, 0, bytes.size);
    fill(bytes, seed);
    if (wrong >= 0) bytes.data[wrong] ^= std::byte{1};
  };
  device.sim->launch(
      static_cast<sim::StreamId>(device.current_stream().id),
      {.writes = {{bytes.data, static_cast<std::size_t>(bytes.size)}}, .body = body});
}

class DeviceDigestTest : public testing::Test {
 protected:
  DeviceDigestTest() { checker.open(store); }

  void TearDown() override {
    checker.close();
    SimulatedDevice::current = StreamId{0};
    device.expect_no_fault();
  }

  std::unique_ptr<DeviceBlock> make(Bytes size, Bytes wrong = -1) {
    auto block = std::make_unique<DeviceBlock>(device, device.allocate(size), size, true);
    compute(device, {block->data(), size}, 1, wrong);
    return block;
  }

  void drop_and_rebuild(Bytes size, Bytes wrong = -1, std::uint64_t kind = 1) {
    const auto original = make(size);
    checker.note_original(*original, kind, true);
    original->drop();
    checker.compare(*original, *make(size, wrong), {.name = "op", .step = ++replays});
  }

  bool found_mismatch() {
    if (const DeviceEventPtr arrival = checker.send()) arrival->synchronize();
    checker.poll();
    return checker.take_mismatch().has_value();
  }

  SimulatedDevice device{{.schedule = sim::Schedule::kLatest}};
  std::shared_ptr<HostStore> store =
      std::make_shared<HostStore>(device.pinned_memory(), 4 * kMiB, nullptr, 0);
  ReplayChecker checker{device};
  std::int64_t replays = 0;
};

TEST_F(DeviceDigestTest, OneWrongBitShowsAnywhereInASmallBlock) {
  constexpr Bytes kSize = 64 * kKiB + 40;
  for (const Bytes wrong : {Bytes{0}, kSize / 8, kSize / 2 + 3, kSize - 41, kSize - 1}) {
    drop_and_rebuild(kSize);
    EXPECT_FALSE(found_mismatch());
    drop_and_rebuild(kSize, wrong);
    EXPECT_TRUE(found_mismatch()) << wrong;
  }
}

TEST_F(DeviceDigestTest, ALargeBlockIsCheckedWholeAtFirstAndThenInPartsThatCoverIt) {
  constexpr Bytes kSize = 3 * ReplayChecker::kSampleSize + 64 * kKiB;
  std::uint64_t kind = 0;
  for (const Bytes wrong : {Bytes{0}, kSize / 3, kSize - 1}) {
    drop_and_rebuild(kSize, wrong, ++kind);
    EXPECT_TRUE(found_mismatch());
    int found = 0;
    for (int round = 0; round < 8; ++round) {
      drop_and_rebuild(kSize, wrong, kind);
      found += found_mismatch() ? 1 : 0;
    }
    EXPECT_GT(found, 0);
    EXPECT_LT(found, 8);
  }
  drop_and_rebuild(kSize, -1, kind);
  EXPECT_FALSE(found_mismatch());
}

TEST_F(DeviceDigestTest, TheHostWaitsOnlyOnceTheRingIsFull) {
  const sim::Counters before = device.sim->counters();
  for (int i = 0; i < ReplayChecker::kRingSlots / 2; ++i) drop_and_rebuild(kKiB);
  EXPECT_EQ(device.sim->counters().host_waits, before.host_waits);
  EXPECT_LE(device.sim->counters().device_to_host.copies - before.device_to_host.copies, 8U);

  drop_and_rebuild(kKiB, 5);
  const std::int64_t wrong = replays;
  for (int i = 0; i < ReplayChecker::kRingSlots; ++i) drop_and_rebuild(kKiB);
  EXPECT_EQ(checker.take_mismatch().value_or(ReplayChecker::Replayed()).step, wrong);
  EXPECT_FALSE(found_mismatch());
}

TEST_F(DeviceDigestTest, ADigestOutlivesTheRingThatItCameThrough) {
  const auto original = make(64 * kKiB);
  checker.note_original(*original, 1, true);
  checker.close();
  EXPECT_EQ(store->pool().in_use(), 0);
  checker.open(store);
  for (const Bytes wrong : {-1, 9}) {
    checker.compare(*original, *make(64 * kKiB, wrong), {});
    EXPECT_EQ(found_mismatch(), wrong >= 0);
  }
}

TEST_F(DeviceDigestTest, AnyStreamMayTakeADigestInMemoryThatWasJustFreed) {
  checker.close();
  make(64 * kKiB).reset();
  checker.open(store);
  for (const StreamId stream : {device.new_stream(), device.new_stream()}) {
    SimulatedDevice::current = stream;
    drop_and_rebuild(64 * kKiB);
  }
  EXPECT_FALSE(found_mismatch());
}

}  // namespace
}  // namespace ebbtide
