#include <gtest/gtest.h>
#include <pthread.h>

#include <cstring>
#include <thread>

#include "simulator/core/plain_allocator.h"

namespace ebbtide::sim {
namespace {

constexpr size_t kSize = 1024;
constexpr size_t kMebi = size_t{1} << 20;

int first_byte(const void* data) { return *static_cast<const unsigned char*>(data); }

struct Rig {
  explicit Rig(const Config& config = {}) : machine(config) {}

  void fill(StreamId stream, void* data, int value, size_t size = kSize) {
    machine->launch(stream, {.name = "fill", .writes = {{data, size}}, .body = [=] {
                               std::memset(data, value, size);
                             }});
  }
  void download(StreamId stream) {
    machine->copy(stream, Direction::kDeviceToHost, pinned, block, kSize);
  }
  void order(StreamId first, StreamId then) {
    const Event event = machine->timeline().record(first);
    machine->timeline().wait(then, event);
  }
  std::vector<std::string> races() { return machine->checker().take_reports(); }

  // Takes the reports.
  bool reported(const std::string& text) {
    const std::vector<std::string> found = races();
    return found.size() == 1 && found[0].find(text) != std::string::npos;
  }

  SharedMachine machine;
  PlainAllocator allocator{machine};
  StreamId side = machine->timeline().create_stream();
  void* block = allocator.allocate(kSize);
  void* pinned = machine->malloc(Space::kPinned, 0, kSize);
};

class AnySchedule : public testing::TestWithParam<Schedule>, public Rig {
 protected:
  AnySchedule() : Rig({.schedule = GetParam()}) {}
  void TearDown() override { EXPECT_EQ(races(), std::vector<std::string>{}); }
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
    allocator.free(block);
    block = allocator.allocate(kSize);
  }
  machine->timeline().synchronize(side);
  machine->host_access({pinned, kSize}, Access::kRead);
  EXPECT_EQ(first_byte(pinned), 199);
}

TEST_P(AnySchedule, AMissingWaitIsARace) {
  fill(kDefaultStream, block, 1);
  download(side);
  EXPECT_TRUE(reported("unordered with a write by fill on stream 0"));
  fill(kDefaultStream, block, 2);
  EXPECT_TRUE(reported("unordered with a read by a copy to the host on stream 8"));
}

TEST_P(AnySchedule, OnlyOverlappingBytesRace) {
  fill(kDefaultStream, block, 1, 100);
  fill(side, static_cast<char*>(block) + 100, 2, 100);
  EXPECT_TRUE(races().empty());
  fill(side, static_cast<char*>(block) + 99, 2, 1);
  EXPECT_TRUE(reported("unordered"));
}

TEST_P(AnySchedule, FreeingUnderACopyIsARace) {
  download(side);
  allocator.free(block);
  EXPECT_TRUE(reported("the allocator on stream 0 frees"));
}

TEST_P(AnySchedule, FreedAndWildAddressesAreReported) {
  allocator.free(block);
  fill(kDefaultStream, block, 1);
  EXPECT_TRUE(reported("freed"));
  fill(kDefaultStream, reinterpret_cast<void*>(0xEBB7800000000000), 1);
  EXPECT_TRUE(reported("unknown address"));
  machine->timeline().synchronize_device(0);
}

TEST_P(AnySchedule, TheHostKnowsOnlyWhatItHasSeenComplete) {
  download(side);
  machine->host_access({pinned, kSize}, Access::kRead);
  EXPECT_TRUE(reported("the host reads"));
  if (GetParam() == Schedule::kLatest) machine->timeline().synchronize(side);
  const Event copied = machine->timeline().record(side);
  while (!machine->timeline().query(copied)) {
  }
  machine->host_access({pinned, kSize}, Access::kRead);
}

TEST_P(AnySchedule, ABackgroundThreadWaitsUncountedWhileAnotherEnqueues) {
  std::thread disk([&] {
    pthread_setname_np(pthread_self(), "ebbtide-disk");
    for (int round = 0; round < 1000; ++round) machine->timeline().synchronize(side);
  });
  for (int round = 0; round < 1000; ++round) download(side);
  disk.join();
  EXPECT_EQ(machine->counters().host_waits, 0);
  EXPECT_EQ(machine->counters().device_to_host.bytes, 1000 * kSize);
}

TEST(Simulator, WorkRunsOnlyAsFarAsTheAwaitedVersionOfAnEvent) {
  Rig rig;
  rig.fill(kDefaultStream, rig.block, 1);
  Event event = rig.machine->timeline().record(kDefaultStream);
  rig.machine->timeline().wait(rig.side, event);
  rig.fill(kDefaultStream, rig.block, 2);
  event = rig.machine->timeline().record(kDefaultStream);
  EXPECT_EQ(first_byte(rig.block), kPoison);
  rig.machine->timeline().synchronize(rig.side);
  EXPECT_EQ(first_byte(rig.block), 1);
  EXPECT_FALSE(rig.machine->timeline().query(event));
}

TEST(Simulator, ABlockIsPoisonedAfterItsLastOrderedUse) {
  Rig rig;
  rig.fill(kDefaultStream, rig.block, 1);
  rig.download(kDefaultStream);
  rig.allocator.free(rig.block);
  rig.machine->timeline().synchronize_device(0);
  EXPECT_EQ(first_byte(rig.pinned), 1);
  EXPECT_EQ(first_byte(rig.block), kPoison);
}

TEST(Simulator, PageableMemoryIsStagedOnTheWayInAndBlocksOnTheWayOut) {
  Rig rig;
  char byte = 1;
  rig.machine->copy(rig.side, Direction::kHostToDevice, rig.block, &byte, 1);
  byte = 2;
  rig.machine->copy(rig.side, Direction::kDeviceToHost, &byte, rig.block, 1);
  EXPECT_EQ(byte, 1);
  EXPECT_EQ(rig.machine->counters().host_waits, 2);
}

TEST(Simulator, EnginesOverlapButEachTakesOneThingAtATime) {
  Rig rig({.speeds = {.link_bandwidth = kSize,
                      .link_latency = 0,
                      .pinning_bandwidth = kSize,
                      .launch_cost = 0}});
  rig.machine->timeline().restart();
  rig.machine->launch(kDefaultStream, {.seconds = 1.5});
  rig.download(rig.side);
  const StreamId second = rig.machine->timeline().create_stream();
  const StreamId third = rig.machine->timeline().create_stream();
  rig.download(second);
  rig.machine->copy(third, Direction::kHostToDevice, rig.block, rig.pinned, kSize);
  EXPECT_EQ(rig.machine->timeline().now(), 0);
  rig.machine->timeline().synchronize(kDefaultStream);
  EXPECT_EQ(rig.machine->timeline().now(), 1.5);
  rig.machine->timeline().synchronize_device(0);
  EXPECT_EQ(rig.machine->timeline().now(), 2);
}

TEST(Simulator, EachDeviceHasItsOwnMemoryAndEngines) {
  Machine machine({.devices = 2, .capacity = kMebi, .speeds = {.launch_cost = 0}});
  EXPECT_NE(machine.malloc(Space::kDevice, 0, kMebi), nullptr);
  EXPECT_EQ(machine.malloc(Space::kDevice, 0, 1), nullptr);
  EXPECT_NE(machine.malloc(Space::kDevice, 1, kMebi), nullptr);
  machine.launch(StreamId{0}, {.seconds = 1});
  machine.launch(StreamId{1}, {.seconds = 3});
  machine.timeline().synchronize_device(0);
  EXPECT_EQ(machine.timeline().now(), 1);
  machine.timeline().synchronize_device(1);
  EXPECT_EQ(machine.timeline().now(), 3);
}

TEST(Simulator, PinningTakesTimeAndHostMemoryIsFinite) {
  Machine machine({.host_memory = 3 * kMebi, .speeds = {.pinning_bandwidth = kMebi}});
  std::byte* pinned = machine.malloc(Space::kPinned, 0, 2 * kMebi);
  EXPECT_EQ(machine.timeline().now(), 2);
  EXPECT_EQ(machine.malloc(Space::kPinned, 0, 2 * kMebi), nullptr);
  machine.free(pinned);
  EXPECT_NE(machine.malloc(Space::kPinned, 0, 2 * kMebi), nullptr);
}

TEST(Simulator, ARecordedStreamIsWaitedForBeforeReuse) {
  Rig rig;
  rig.download(rig.side);
  rig.allocator.record_stream(rig.block, rig.side);
  rig.allocator.free(rig.block);
  EXPECT_EQ(rig.allocator.allocate(kSize), rig.block);
  rig.fill(kDefaultStream, rig.block, 1);
  EXPECT_TRUE(rig.races().empty());
}

TEST(Simulator, InjectedFaultsStrikeAndPass) {
  Rig rig({.capacity = 4 * kMebi});
  Machine& machine = *rig.machine.lock();
  EXPECT_EQ(machine.memory().take(5 * kMebi), 4 * kMebi - kSize);
  EXPECT_EQ(machine.malloc(Space::kDevice, 0, 1), nullptr);
  machine.memory().give_back();
  machine.memory().inject({2, 1});
  EXPECT_NE(machine.malloc(Space::kDevice, 0, 1), nullptr);
  EXPECT_EQ(machine.malloc(Space::kDevice, 0, 1), nullptr);
  EXPECT_NE(machine.malloc(Space::kDevice, 0, 1), nullptr);

  machine.memory().fail_pinning_after(kSize);
  EXPECT_EQ(machine.malloc(Space::kPinned, 0, 1), nullptr);
  machine.fail_copy({1, 1});
  EXPECT_THROW(rig.download(rig.side), CopyFailed);
  rig.download(rig.side);
  EXPECT_EQ(machine.counters().device_to_host.copies, 1);
}

TEST(Simulator, TagsSurviveATripInPiecesAndShowOneThatIsMissingOrMisplaced) {
  constexpr size_t kHalf = 2 * kMebi;
  SharedMachine machine({.hollow = true});
  PlainAllocator allocator(machine);
  const Span first{allocator.allocate(2 * kHalf), 2 * kHalf};
  std::byte* host = machine->malloc(Space::kPinned, 0, 2 * kHalf);
  machine->tags().set(first, 7);
  machine->copy(kDefaultStream, Direction::kDeviceToHost, host, first.data, first.size);
  const auto arrives = [&](std::initializer_list<std::pair<size_t, size_t>> pieces) {
    const Span second{allocator.allocate(2 * kHalf), 2 * kHalf};
    const auto locked = machine.lock();
    for (const auto& [to, from] : pieces) {
      locked->copy(kDefaultStream, Direction::kHostToDevice, second.bytes() + to, host + from,
                   kHalf);
    }
    return locked->tags().digest(second) == locked->tags().digest(first);
  };
  EXPECT_TRUE(arrives({{kHalf, kHalf}, {0, 0}}));
  EXPECT_FALSE(arrives({{0, 0}}));
  EXPECT_FALSE(arrives({{0, kHalf}, {kHalf, 0}}));
}

}  // namespace
}  // namespace ebbtide::sim
