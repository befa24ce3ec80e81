#include <gtest/gtest.h>
#include <pthread.h>

#include <cstring>
#include <thread>

#include "simulator/core/device.h"

namespace ebbtide::sim {
namespace {

constexpr size_t kSize = 1024;
constexpr size_t kMebi = size_t{1} << 20;

int first_byte(const void* data) { return *static_cast<const unsigned char*>(data); }

struct Rig {
  explicit Rig(const Config& config = {}) : device(config) {}

  void fill(StreamId stream, void* data, int value, size_t size = kSize) {
    device.launch(stream, {.name = "fill", .writes = {{data, size}}, .body = [=] {
                             std::memset(data, value, size);
                           }});
  }
  void download(StreamId stream) {
    device.copy(stream, Direction::kDeviceToHost, pinned, block, kSize);
  }
  void order(StreamId first, StreamId then) { device.wait(then, device.record(first)); }

  // Takes the reports.
  bool reported(const std::string& text) {
    const std::vector<std::string> races = device.races();
    return races.size() == 1 && races[0].find(text) != std::string::npos;
  }

  Device device;
  StreamId side = device.create_stream();
  void* block = device.allocate(kSize);
  void* pinned = device.allocate_pinned(kSize);
};

class AnySchedule : public testing::TestWithParam<Schedule>, public Rig {
 protected:
  AnySchedule() : Rig({.schedule = GetParam()}) {}
  void TearDown() override { EXPECT_EQ(device.races(), std::vector<std::string>{}); }
};

INSTANTIATE_TEST_SUITE_P(Simulator, AnySchedule,
                         testing::Values(Schedule::kEager, Schedule::kLatest, Schedule::kRandom,
                                         Schedule::kTimed));

TEST_P(AnySchedule, OrderedWorkGivesTheRightBytesAndNoRace) {
  for (int round = 0; round < 10'000; ++round) {
    fill(kDefaultStream, block, round % 200);
    order(kDefaultStream, side);
    download(side);
    order(side, kDefaultStream);
    device.free(block);
    block = device.allocate(kSize);
  }
  device.synchronize(side);
  device.host_access({pinned, kSize}, Access::kRead);
  EXPECT_EQ(first_byte(pinned), 199);
}

TEST_P(AnySchedule, AMissingWaitIsARace) {
  fill(kDefaultStream, block, 1);
  download(side);
  EXPECT_TRUE(reported("unordered with a write by fill on stream 0"));
  fill(kDefaultStream, block, 2);
  EXPECT_TRUE(reported("unordered with a read by a copy to the host on stream 1"));
}

TEST_P(AnySchedule, OnlyOverlappingBytesRace) {
  fill(kDefaultStream, block, 1, 100);
  fill(side, static_cast<char*>(block) + 100, 2, 100);
  EXPECT_TRUE(device.races().empty());
  fill(side, static_cast<char*>(block) + 99, 2, 1);
  EXPECT_TRUE(reported("unordered"));
}

TEST_P(AnySchedule, FreeingUnderACopyIsARace) {
  download(side);
  device.free(block);
  EXPECT_TRUE(reported("the allocator on stream 0 frees"));
  device.free_pinned(pinned);
  EXPECT_TRUE(reported("the host frees"));
}

TEST_P(AnySchedule, FreedAndWildAddressesAreReported) {
  device.free(block);
  fill(kDefaultStream, block, 1);
  EXPECT_TRUE(reported("freed"));
  fill(kDefaultStream, reinterpret_cast<void*>(0xEBB7800000000000), 1);
  EXPECT_TRUE(reported("unknown address"));
  device.synchronize();
}

TEST_P(AnySchedule, TheHostKnowsOnlyWhatItHasSeenComplete) {
  download(side);
  device.host_access({pinned, kSize}, Access::kRead);
  EXPECT_TRUE(reported("the host reads"));
  if (GetParam() == Schedule::kLatest) device.synchronize(side);
  while (!device.query(side)) {
  }
  device.host_access({pinned, kSize}, Access::kRead);
}

TEST_P(AnySchedule, ABackgroundThreadWaitsUncountedWhileAnotherEnqueues) {
  std::thread disk([&] {
    pthread_setname_np(pthread_self(), "ebbtide-disk");
    for (int round = 0; round < 1000; ++round) device.synchronize(side);
  });
  for (int round = 0; round < 1000; ++round) download(side);
  disk.join();
  EXPECT_EQ(device.counters().host_waits, 0);
  EXPECT_EQ(device.counters().device_to_host.bytes, 1000 * kSize);
}

TEST(Simulator, WorkRunsOnlyAsFarAsTheAwaitedVersionOfAnEvent) {
  Rig rig;
  rig.fill(kDefaultStream, rig.block, 1);
  Event event = rig.device.record(kDefaultStream);
  rig.device.wait(rig.side, event);
  rig.fill(kDefaultStream, rig.block, 2);
  event = rig.device.record(kDefaultStream);
  EXPECT_EQ(first_byte(rig.block), kPoison);
  rig.device.synchronize(rig.side);
  EXPECT_EQ(first_byte(rig.block), 1);
  EXPECT_FALSE(rig.device.query(event));
}

TEST(Simulator, ABlockIsPoisonedAfterItsLastOrderedUse) {
  Rig rig;
  rig.fill(kDefaultStream, rig.block, 1);
  rig.download(kDefaultStream);
  rig.device.free(rig.block);
  rig.device.synchronize();
  EXPECT_EQ(first_byte(rig.pinned), 1);
  EXPECT_EQ(first_byte(rig.block), kPoison);
}

TEST(Simulator, PageableMemoryIsStagedOnTheWayInAndBlocksOnTheWayOut) {
  Rig rig;
  char byte = 1;
  rig.device.copy(rig.side, Direction::kHostToDevice, rig.block, &byte, 1);
  byte = 2;
  rig.device.copy(rig.side, Direction::kDeviceToHost, &byte, rig.block, 1);
  EXPECT_EQ(byte, 1);
  EXPECT_EQ(rig.device.counters().host_waits, 2);
}

TEST(Simulator, EnginesOverlapButEachTakesOneThingAtATime) {
  Rig rig({.speeds = {.link_bandwidth = kSize, .link_latency = 0, .launch_cost = 0}});
  rig.device.launch(kDefaultStream, {.seconds = 1.5});
  rig.download(rig.side);
  rig.download(rig.device.create_stream());
  rig.device.copy(rig.device.create_stream(), Direction::kHostToDevice, rig.block, rig.pinned,
                  kSize);
  EXPECT_EQ(rig.device.now(), 0);
  rig.device.synchronize(kDefaultStream);
  EXPECT_EQ(rig.device.now(), 1.5);
  rig.device.synchronize();
  EXPECT_EQ(rig.device.now(), 2);
}

TEST(Simulator, SegmentsHaveCudasSizes) {
  for (const size_t scale : {1, 16}) {
    const size_t unit = kMebi / scale;
    for (const auto& [size, segment] :
         {std::pair{unit, 2 * unit}, {unit + 1, 20 * unit}, {10 * unit + 1, 12 * unit}}) {
      Device device({.scale = scale, .hollow = true});
      device.allocate(size);
      EXPECT_EQ(device.memory_stats().reserved_bytes.current, segment);
      EXPECT_EQ(device.memory_stats().allocated_bytes.current, (size + 511) / 512 * 512);
    }
  }
}

TEST(Simulator, BlocksFitBestAndMergeWithinTheirStream) {
  Device device;
  std::vector<void*> blocks;
  for (const size_t size : {2048, 512, 1024, 512}) blocks.push_back(device.allocate(size));
  device.free(blocks[0]);
  device.free(blocks[2]);
  EXPECT_EQ(device.allocate(1000), blocks[2]);
  device.free(blocks[2]);
  device.free(blocks[1]);
  EXPECT_NE(device.allocate(3584, device.create_stream()), blocks[0]);
  EXPECT_EQ(device.allocate(3584), blocks[0]);
}

TEST(Simulator, ARecordedStreamDelaysReuse) {
  Rig rig;
  rig.download(rig.side);
  rig.device.record_stream(rig.block, rig.side);
  rig.device.record_pinned(rig.pinned, rig.side);
  rig.device.free(rig.block);
  rig.device.free_pinned(rig.pinned);
  EXPECT_NE(rig.device.allocate(kSize), rig.block);
  EXPECT_NE(rig.device.allocate_pinned(kSize), rig.pinned);
  rig.device.synchronize(rig.side);
  EXPECT_EQ(rig.device.allocate(kSize), rig.block);
  EXPECT_EQ(rig.device.allocate_pinned(kSize / 2 + 1), rig.pinned);
  EXPECT_TRUE(rig.device.races().empty());
}

TEST(Simulator, AtTheCapTheCacheIsReleasedAndThenMemoryRunsOut) {
  Device device({.capacity = 64 * kMebi, .hollow = true});
  device.set_memory_fraction(0.5);
  device.free(device.allocate(20 * kMebi));
  device.allocate(30 * kMebi);
  EXPECT_EQ(device.memory_stats().num_alloc_retries, 1);
  EXPECT_EQ(device.counters().host_waits, 1);
  EXPECT_THROW(device.allocate(2 * kMebi), OutOfMemory);
  EXPECT_EQ(device.memory_stats().num_ooms, 1);
}

TEST(Simulator, InjectedFaultsStrikeAndPass) {
  Device device({.capacity = 4 * kMebi});
  EXPECT_EQ(device.take_memory(5 * kMebi), 4 * kMebi);
  EXPECT_THROW(device.allocate(1), OutOfMemory);
  device.give_back_memory();
  device.fail_allocation(2);
  device.allocate(1);
  EXPECT_THROW(device.allocate(1), OutOfMemory);
  device.allocate(1);

  device.fail_pinning_after(4096);
  device.free_pinned(device.allocate_pinned(2049));
  EXPECT_THROW(device.allocate_pinned(1), PinningFailed);
  device.empty_pinned_cache();
  device.allocate_pinned(1);
  EXPECT_EQ(device.counters().peak_pinned_bytes, 4096);
}

}  // namespace
}  // namespace ebbtide::sim
