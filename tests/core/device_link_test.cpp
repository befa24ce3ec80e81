// `make test-mutants` checks that these fail without any one of the engine's waits.
#include "backends/device/host/device_link.h"

#include <random>
#include <thread>

#include "backends/device/operator_cost.h"
#include "simulated_device.h"

namespace ebbtide {
namespace {

// A block, and what it should hold.
struct Tracked {
  std::unique_ptr<DeviceBlock> block;
  Bytes size = 0;
  std::uint64_t seed = 0;
  CompletionPtr transfer{};
  bool away = false;  // or on its way
};

class Rig {
 public:
  Rig(sim::Schedule schedule, std::uint64_t seed, Bytes host, Bytes disk = kUnlimited)
      : device({.schedule = schedule, .seed = seed}),
        store(std::make_shared<HostStore>(device.pinned_memory(), host,
                                          disk > 0 ? std::make_shared<SpillFile>(kFolder) : nullptr,
                                          disk)),
        link(std::make_unique<DeviceLink>(device, store, 128 * kKiB, 64 * kKiB, 4 * kMiB)) {}

  ~Rig() {
    link.reset();
    store.reset();
    device.expect_no_fault();
  }

  Tracked make(Bytes size) {
    Tracked made{std::make_unique<DeviceBlock>(device, device.allocate(size), size, true), size};
    write(made);
    return made;
  }

  void write(Tracked& tracked) {
    load(tracked);
    tracked.block->prepare_write();
    device.write({tracked.block->data(), tracked.size}, tracked.seed = ++last_seed_);
  }

  void check(Tracked& tracked) {
    load(tracked);
    tracked.block->prepare_read();
    device.check({tracked.block->data(), tracked.size}, tracked.seed);
  }

  // Starts it on its way, out or in.
  void move(Tracked& tracked, bool to_disk = false) {
    finish(tracked);
    DeviceBlock& block = *tracked.block;
    tracked.transfer = tracked.away ? link->swap_in(block, WorkQueue::Urgency::kInOrder)
                                    : link->swap_out(block, to_disk);
    tracked.away = !tracked.away;
  }

  // Starts them on their way out, as a hint would.
  void send(std::span<Tracked> blocks, const Route& route) {
    Bytes pack = 0;
    for (const Tracked& tracked : blocks) pack += tracked.block->size();
    for (Tracked& tracked : blocks) {
      tracked.transfer = link->swap_out(*tracked.block, false, route.pool, route.packed ? pack : 0);
      tracked.away = true;
      pack -= tracked.block->size();
    }
  }

  // As in the engine, a transfer that fails leaves its block where it was.
  static void finish(Tracked& tracked) {
    try {
      if (const CompletionPtr transfer = std::move(tracked.transfer)) transfer->wait();
    } catch (...) {
      tracked.away = !tracked.away;
      throw;
    }
  }

  static void withdraw(Tracked& tracked) {
    if (tracked.transfer && tracked.transfer->cancel()) tracked.away = !tracked.away;
    finish(tracked);
  }

  void load(Tracked& tracked) {
    if (tracked.away) withdraw(tracked);
    if (tracked.away) move(tracked);
    finish(tracked);
  }

  SimulatedDevice device;
  std::shared_ptr<HostStore> store;
  std::unique_ptr<DeviceLink> link;

 private:
  std::uint64_t last_seed_ = 0;
};

// As a program would go on with it: on another stream, behind the work that it queued itself.
void surrender(Rig& rig, Tracked& tracked, StreamId other) {
  rig.load(tracked);
  const StreamId user = SimulatedDevice::current;
  const std::unique_ptr<Buffer> buffer = tracked.block->surrender();
  rig.device.record_event(user)->block(other);
  SimulatedDevice::current = other;
  rig.device.check({buffer->data(), tracked.size}, tracked.seed);
  rig.device.record_event(other)->block(user);
  SimulatedDevice::current = user;
}

void shuffle_blocks(Rig& rig, std::uint64_t seed) {
  constexpr std::array kSizes = {8 * kKiB, 20 * kKiB, 32 * kKiB, 96 * kKiB, 300 * kKiB};
  std::mt19937 random(seed);
  const auto make = [&] { return rig.make(kSizes[random() % kSizes.size()]); };
  const std::array streams = {StreamId{0}, seed % 2 == 0 ? StreamId{0} : rig.device.new_stream()};
  std::vector<Tracked> blocks(32);
  std::ranges::generate(blocks, make);
  for (int action = 0; action < 1500; ++action) {
    Tracked& tracked = blocks[random() % blocks.size()];
    const auto choice = random() % 32;
    if (choice < 14) {
      rig.move(tracked, choice == 0);
    } else if (choice < 17) {
      Rig::finish(tracked);
    } else if (choice < 19) {
      Rig::withdraw(tracked);
    } else if (choice < 22) {
      rig.check(tracked);
    } else if (choice < 25) {
      rig.write(tracked);
    } else if (choice < 27) {
      Rig::withdraw(tracked);
      tracked = make();
    } else if (choice == 27) {
      rig.load(tracked);
      tracked.block->move_to(rig.device.allocate(tracked.size));
    } else if (choice == 28) {
      rig.load(tracked);
      tracked.block = tracked.block->clone();
    } else if (choice == 29) {
      SimulatedDevice::current = streams[random() % 2];
    } else if (choice == 30) {
      rig.link->advance(60e-6);
    } else if (action % 8 == 0) {
      surrender(rig, tracked, streams[random() % 2]);
      tracked = make();
    }
  }
  for (Tracked& tracked : blocks) rig.check(tracked);
}

TEST(DeviceLink, KeepsEveryBlockUnderRandomUseAndEverySchedule) {
  for (const auto schedule : {sim::Schedule::kLatest, sim::Schedule::kRandom}) {
    for (std::uint64_t seed = 0; seed < 8 && !HasFailure(); ++seed) {
      const Bytes host = seed < 6 ? kMiB : 64 * kMiB;
      Rig rig(schedule, seed, host);
      shuffle_blocks(rig, seed);
      EXPECT_EQ(rig.store->read().bytes > 0, host == kMiB);
      EXPECT_LE(rig.store->pool().held(), host);
    }
  }
}

TEST(DeviceLink, NeverMakesTheHostWaitWhileTheHostTierHasRoom) {
  Rig rig(sim::Schedule::kLatest, 0, 64 * kMiB);
  Tracked tracked = rig.make(kMiB);
  const std::uint64_t waits = rig.device.sim->counters().host_waits;
  for (int round = 0; round < 100; ++round) {
    rig.move(tracked);
    Rig::finish(tracked);
    EXPECT_EQ(tracked.block->data(), nullptr);
    rig.check(tracked);
    rig.write(tracked);
  }
  EXPECT_EQ(rig.device.sim->counters().host_waits, waits);
}

TEST(DeviceLink, WritesAnUnchangedBlockOnce) {
  Rig rig(sim::Schedule::kLatest, 0, 64 * kMiB);
  Tracked tracked = rig.make(kMiB);
  for (int round = 0; round < 3; ++round) {
    rig.move(tracked);
    Rig::finish(tracked);
    rig.check(tracked);
  }
  EXPECT_EQ(rig.link->outbound().bytes, kMiB);
  EXPECT_EQ(rig.link->inbound().bytes, 3 * kMiB);
}

TEST(DeviceLink, FillsItsSlabsWithBlocksOfAnAwkwardSize) {
  Rig rig(sim::Schedule::kLatest, 0, 16 * kMiB, 0);
  while (rig.store->pool().held() < 8 * kMiB) ASSERT_TRUE(rig.store->pin_more());
  const Bytes pinned = rig.store->pool().held();
  std::vector<Tracked> blocks(10);  // Each is just over a third of a slab.
  std::ranges::generate(blocks, [&] { return rig.make(704 * kKiB); });
  for (Tracked& tracked : blocks) rig.move(tracked);
  for (Tracked& tracked : blocks) Rig::finish(tracked);
  EXPECT_EQ(rig.store->pool().held(), pinned);
  for (Tracked& tracked : blocks) rig.check(tracked);
}

TEST(DeviceLink, GivesSmallBlocksOneCopyEachWay) {
  Rig rig(sim::Schedule::kLatest, 0, 64 * kMiB);
  std::vector<Tracked> blocks(16);
  std::ranges::generate(blocks, [&] { return rig.make(8 * kKiB); });
  for (int way = 0; way < 2; ++way) {
    for (Tracked& tracked : blocks) rig.move(tracked);
    for (Tracked& tracked : blocks) Rig::finish(tracked);
  }
  for (Tracked& tracked : blocks) rig.check(tracked);
  EXPECT_EQ(rig.link->outbound().transfers, 1);
  EXPECT_EQ(rig.link->inbound().transfers, 1);
}

TEST(DeviceLink, WidensItsGroupsForAPack) {
  Rig rig(sim::Schedule::kLatest, 0, 64 * kMiB);
  std::vector<Tracked> blocks(12);
  std::ranges::generate(blocks, [&] { return rig.make(300 * kKiB); });
  rig.send(blocks, {.packed = true});
  for (Tracked& tracked : blocks) Rig::finish(tracked);
  for (Tracked& tracked : blocks) rig.move(tracked);
  for (Tracked& tracked : blocks) rig.check(tracked);
  EXPECT_EQ(rig.link->outbound().transfers, 1);
  EXPECT_EQ(rig.link->inbound().transfers, 1);

  for (Tracked& tracked : blocks) rig.write(tracked);
  rig.send(blocks, {.packed = true});
  rig.link->narrow();
  for (Tracked& tracked : blocks) Rig::finish(tracked);
  EXPECT_EQ(rig.device.memory().allocated, 256 * kKiB);
  for (Tracked& tracked : blocks) rig.check(tracked);
}

TEST(DeviceLink, ReturnsBorrowedMemoryOnlyOnceItsCopiesHaveEnded) {
  for (const bool packed : {false, true}) {
    for (const bool loaded : {false, true}) {
      Rig rig(sim::Schedule::kLatest, 0, kMiB);
      const auto pool =
          std::make_shared<PinnedPool>(PoolOptions{.cap = kMiB}, rig.device.pinned_memory());
      std::vector<Tracked> blocks(4);
      std::ranges::generate(blocks, [&] { return rig.make(256 * kKiB); });
      rig.send(blocks, {pool, packed});
      for (Tracked& tracked : blocks) Rig::finish(tracked);
      EXPECT_EQ(pool->in_use(), kMiB);
      for (Tracked& tracked : blocks) loaded ? rig.load(tracked) : void(tracked = rig.make(kKiB));
      EXPECT_EQ(pool->in_use(), 0);
      const os::Span host = pool->acquire(kMiB);
      std::memset(host.data, 0xab, host.size);
      for (Tracked& tracked : blocks) rig.check(tracked);
      rig.device.record_event(SimulatedDevice::current)->synchronize();
      EXPECT_EQ(std::count(host.data, host.data + host.size, std::byte{0xab}), kMiB);
      pool->release(host.data);
    }
  }
}

TEST(DeviceLink, LeavesABlockWhereItIsIfTheTiersBelowAreFullOrFail) {
  for (const Bytes disk : {Bytes{0}, kUnlimited}) {
    Rig rig(sim::Schedule::kLatest, 0, kMiB, disk);
    Tracked tracked = rig.make(2 * kMiB);
    {
      const Fault fault(os::Call::kWrite, EIO);
      EXPECT_ANY_THROW(rig.link->swap_out(*tracked.block, false)->wait());
    }
    rig.check(tracked);
  }
}

TEST(DeviceLink, LoadsABlockOnceItsDiskReadsAgain) {
  Rig rig(sim::Schedule::kLatest, 0, kMiB);
  Tracked tracked = rig.make(4 * kMiB);
  rig.move(tracked);
  Rig::finish(tracked);
  {
    const Fault fault(os::Call::kRead, EIO);
    rig.move(tracked);
    EXPECT_THROW(Rig::finish(tracked), SpillError);
  }
  rig.check(tracked);
}

TEST(DeviceLink, OutlastsACopyFromAPieceThatDiedOnItsWayToDisk) {
  static std::atomic<bool> writing;
  static std::atomic<bool> may_end;
  writing = may_end = false;
  {
    Rig rig(sim::Schedule::kLatest, 0, 8 * kMiB);
    os::set_fault_hook([](os::Call call) {
      if (call != os::Call::kWrite) return 0;
      writing = true;
      while (!may_end) std::this_thread::yield();
      return 0;
    });
    // With no groups it takes the probe's slab. Freeing a second one would wait for the device.
    rig.link = std::make_unique<DeviceLink>(rig.device, rig.store, 0, 0, 0);
    Tracked tracked = rig.make(64 * kKiB);
    rig.move(tracked, /*to_disk=*/true);
    Rig::finish(tracked);
    while (!writing) std::this_thread::yield();
    rig.load(tracked);
    tracked.block.reset();
    rig.link.reset();
    may_end = true;
  }
  os::set_fault_hook(nullptr);
}

TEST(DeviceLink, OutlastsTheCopiesThatAreStillQueuedEachWay) {
  for (const int moves : {1, 2}) {
    Rig rig(sim::Schedule::kLatest, 0, 64 * kMiB);
    Tracked tracked = rig.make(kMiB);
    for (int i = 0; i < moves; ++i) rig.move(tracked);
    Rig::finish(tracked);
  }
}

TEST(DeviceLink, MeasuresItselfOnlyOnceKernelsHaveLeftItsBuffer) {
  Rig rig(sim::Schedule::kLatest, 0, 64 * kMiB);
  rig.make(64 * kKiB);  // and freed under its kernel
  rig.link = std::make_unique<DeviceLink>(rig.device, rig.store, 128 * kKiB, 64 * kKiB, 4 * kMiB);
}

TEST(DeviceBlock, IsReadyForAnyStreamOnceItIsSurrendered) {
  Rig rig(sim::Schedule::kLatest, 0, 64 * kMiB);
  Tracked tracked = rig.make(kMiB);
  rig.device.sim->timeline().synchronize_device(0);
  rig.move(tracked);
  Rig::finish(tracked);
  rig.load(tracked);
  const std::unique_ptr<Buffer> buffer = tracked.block->surrender();
  SimulatedDevice::current = rig.device.new_stream();
  rig.device.check({buffer->data(), tracked.size}, tracked.seed);
  rig.device.sim->timeline().synchronize_device(0);
}

TEST(DeviceBlock, IsNotReusedUnderTheStreamThatItWasSurrenderedOn) {
  Rig rig(sim::Schedule::kLatest, 0, 64 * kMiB);
  Tracked tracked = rig.make(kMiB);
  SimulatedDevice::current = rig.device.new_stream();
  rig.check(tracked);
  tracked.block->surrender();
}

TEST(DeviceBlock, IsNotReusedUnderItsFirstStreamAfterALoadOnAnother) {
  Rig rig(sim::Schedule::kLatest, 0, 64 * kMiB);
  Tracked tracked = rig.make(kMiB);
  rig.move(tracked);
  Rig::finish(tracked);
  SimulatedDevice::current = rig.device.new_stream();
  rig.load(tracked);
  const std::unique_ptr<Buffer> buffer = tracked.block->surrender();
  SimulatedDevice::current = StreamId{0};
  rig.device.check({buffer->data(), tracked.size}, tracked.seed);
}

TEST(DeviceLink, ReadsEverythingBackFromADiskThatIsFullOrAtItsCap) {
  for (const bool capped : {false, true}) {
    Rig rig(sim::Schedule::kLatest, 0, kMiB, capped ? 2 * kMiB : kUnlimited);
    std::vector<Tracked> blocks(48);
    std::ranges::generate(blocks, [&] { return rig.make(100 * kKiB); });
    const Fault fault(os::Call::kAllocate, ENOSPC, capped ? 1 << 20 : 12);
    blocks.push_back(rig.make(64 * kMiB));
    int refused = 0;
    for (Tracked& tracked : blocks) {
      try {
        rig.move(tracked);
        Rig::finish(tracked);
      } catch (const std::runtime_error&) {
        ++refused;
      }
    }
    EXPECT_GT(refused, 0);
    for (Tracked& tracked : blocks) rig.check(tracked);
    EXPECT_GT(rig.store->read().bytes, 0);
  }
}

TEST(DeviceLink, ReadsFromAFullDiskWhenTheFreePinnedMemoryIsAllInSmallHoles) {
  Rig rig(sim::Schedule::kLatest, 0, 8 * kMiB, kMiB);
  Tracked large = rig.make(kMiB);
  rig.move(large, /*to_disk=*/true);
  Rig::finish(large);

  const auto swapped_out = [&](int count, Bytes size) {
    std::vector<Tracked> blocks(count);
    for (Tracked& tracked : blocks) {
      tracked = rig.make(size);
      rig.move(tracked);
      Rig::finish(tracked);
    }
    return blocks;
  };
  swapped_out(6, kMiB);  // leaves slabs of this size
  // Every other block leaves a hole that is too small for the later ones.
  std::vector<Tracked> kept;
  for (const auto& [count, size] : {std::pair(24, 256 * kKiB), std::pair(4, 512 * kKiB)}) {
    std::vector<Tracked> blocks = swapped_out(count, size);
    for (int i = 0; i < count; i += 2) kept.push_back(std::move(blocks[i]));
  }

  rig.check(large);
  EXPECT_EQ(rig.store->read().bytes, kMiB);
  EXPECT_LE(rig.store->pool().held(), 8 * kMiB);
  for (Tracked& tracked : kept) rig.check(tracked);
}

// As `loss.item()` makes.
Seconds time_of_a_small_copy(Rig& rig, bool to_host) {
  const std::unique_ptr<Buffer> buffer = rig.device.allocate(8);
  const std::shared_ptr<std::byte> host = rig.device.pinned_memory()->pin(4096);
  const DeviceEventPtr start = rig.device.record_event(StreamId{0});
  to_host ? rig.device.copy_to_host({host.get(), buffer->data(), 8}, StreamId{0})
          : rig.device.copy_from_host({buffer->data(), host.get(), 8}, StreamId{0});
  const DeviceEventPtr end = rig.device.record_event(StreamId{0});
  end->synchronize();
  return end->since(*start);
}

TEST(DeviceLink, TheProgramsOwnCopyWaitsForAtMostOnePiece) {
  Rig rig(sim::Schedule::kTimed, 0, 64 * kMiB);
  std::vector<Tracked> blocks(16);
  std::ranges::generate(blocks, [&] { return rig.make(2 * kMiB); });
  const Seconds one = 2.0 * kMiB / rig.link->speed().out;
  for (const bool to_host : {true, false}) {
    for (Tracked& tracked : blocks) rig.move(tracked);
    EXPECT_LT(time_of_a_small_copy(rig, to_host), 1.5 * one);
    // The rest goes on as operators take their time.
    rig.link->advance(20 * one);
    for (const Tracked& tracked : blocks) EXPECT_TRUE(tracked.transfer->done());
    for (Tracked& tracked : blocks) Rig::finish(tracked);
    rig.device.sim->timeline().synchronize_device(0);
  }
  for (Tracked& tracked : blocks) rig.check(tracked);
}

TEST(DeviceLink, ABlockThatWasWithdrawnHalfSentHasNoCopy) {
  Rig rig(sim::Schedule::kLatest, 0, 8 * kMiB);
  Tracked tracked = rig.make(3 * kMiB);
  rig.move(tracked);
  Rig::withdraw(tracked);
  EXPECT_EQ(rig.link->outbound().bytes, kMiB);
  EXPECT_FALSE(tracked.block->has_clean_copy());
  rig.move(tracked);
  Rig::finish(tracked);
  rig.check(tracked);
}

TEST(DeviceLink, NoticesThatOthersShareIt) {
  Rig rig(sim::Schedule::kTimed, 0, 64 * kMiB);
  const double alone = rig.link->speed().out;
  std::vector<Tracked> blocks(16);
  std::ranges::generate(blocks, [&] { return rig.make(2 * kMiB); });
  const std::unique_ptr<Buffer> buffer = rig.device.allocate(2 * kMiB);
  const std::shared_ptr<std::byte> host = rig.device.pinned_memory()->pin(2 * kMiB);
  const StreamId other = rig.device.new_stream();
  while (rig.store->pin_more()) {
  }
  for (Tracked& tracked : blocks) {
    rig.device.sim->timeline().synchronize_device(0);
    rig.device.copy_to_host({host.get(), buffer->data(), 2 * kMiB}, other);
    rig.move(tracked);
    Rig::finish(tracked);
  }
  rig.device.sim->timeline().synchronize_device(0);
  rig.link->end_step();
  EXPECT_LT(rig.link->speed().out, 0.7 * alone);
}

TEST(DeviceBlock, AStreamThatTakesItOverDoesNotWaitForLaterKernels) {
  Rig rig(sim::Schedule::kTimed, 0, 8 * kMiB);
  std::array shards = {rig.make(64 * kKiB), rig.make(64 * kKiB)};
  const StreamId prefetcher = rig.device.new_stream();
  const DeviceEventPtr start = rig.device.record_event(StreamId{0});
  for (Tracked& shard : shards) {
    SimulatedDevice::current = prefetcher;
    shard.block->prepare_read();
    rig.device.sim->launch(sim::kDefaultStream, {.seconds = 1});
  }
  const DeviceEventPtr end = rig.device.record_event(prefetcher);
  end->synchronize();
  EXPECT_LT(end->since(*start), 0.5);
}

TEST(OperatorCost, SettlesOnTheShortestSampleWhateverHasRun) {
  SimulatedDevice device({});
  OperatorCost cost({.seconds = 9});
  for (const Seconds seconds : {2.0, 1.0}) {
    const DeviceEventPtr start = device.record_event(StreamId{0});
    device.sim->launch(sim::kDefaultStream, {.seconds = seconds});
    cost.add_sample(start, device.record_event(StreamId{0}));
  }
  EXPECT_EQ(cost.seconds(), 9);
  EXPECT_NEAR(cost.settled_seconds(), 1, 0.01);
}

}  // namespace
}  // namespace ebbtide
