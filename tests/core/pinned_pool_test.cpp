#include "backends/device/host/pinned_pool.h"

#include <bit>
#include <future>
#include <random>
#include <thread>

#include "base/errors.h"
#include "support.h"

namespace ebbtide {
namespace {

// Pins up to a limit, at `offset` bytes into a page.
class FakeSource final : public SlabSource {
 public:
  explicit FakeSource(Bytes limit = kUnlimited, Bytes offset = 0)
      : limit_(limit), offset_(offset) {}

  std::shared_ptr<std::byte> pin(Bytes size) override {
    EXPECT_TRUE(std::has_single_bit(static_cast<std::uint64_t>(size)));
    if (pinned + size > limit_) return nullptr;
    const std::shared_ptr<std::byte> memory = map_pageable(size + offset_);
    pinned += size;
    return {memory.get() + offset_, [this, memory, size](std::byte*) { pinned -= size; }};
  }

  std::atomic<Bytes> pinned = 0;

 private:
  Bytes limit_;
  Bytes offset_;
};

struct FakeEvent final : Completion {
  bool done() const override {
    ++polls;
    on_poll();
    return passed;
  }
  void wait() override {
    ++waits;
    on_wait();
    passed = true;
  }
  bool cancel() override { return false; }

  std::atomic<bool> passed = false;
  mutable std::atomic<int> polls = 0;
  std::atomic<int> waits = 0;
  std::function<void()> on_poll = [] {};
  std::function<void()> on_wait = [] {};
};

std::shared_ptr<FakeEvent> new_event() { return std::make_shared<FakeEvent>(); }
void break_down() { throw std::out_of_range("broken"); }

// Acquires the sizes in order, and releases them in reverse, as a training step does.
void run_step(PinnedPool& pool, const std::vector<Bytes>& sizes) {
  std::vector<std::byte*> blocks;
  blocks.reserve(sizes.size());
  for (const Bytes size : sizes) blocks.push_back(pool.acquire(size).data);
  for (; !blocks.empty(); blocks.pop_back()) pool.release(blocks.back());
}

std::vector<Bytes> layers(Bytes length) {
  std::vector<Bytes> sizes;
  for (int layer = 0; layer < 8; ++layer) {
    for (const Bytes width : {1024, 3072, 1024, 4096}) sizes.push_back(length * width);
  }
  return sizes;
}

class EitherPool : public testing::TestWithParam<bool> {
 protected:
  std::shared_ptr<FakeSource> source_ = GetParam() ? std::make_shared<FakeSource>() : nullptr;
};
INSTANTIATE_TEST_SUITE_P(PinnedPool, EitherPool, testing::Bool(),
                         [](const auto& info) { return info.param ? "Pinned" : "Pageable"; });

TEST_P(EitherPool, WastesAtMostFivePercentJustOverAPowerOfTwo) {
  for (Bytes power = 16 * kKiB; power <= 64 * kMiB; power *= 2) {
    PinnedPool pool({.cap = 64 * kGiB}, source_);
    // Stops when a fourth slab is needed, so that three are as full as they get.
    Bytes held = 0;
    Bytes in_blocks = 0;
    for (pool.acquire(power + 1); pool.system_allocations() <= 3; pool.acquire(power + 1)) {
      held = pool.held();
      in_blocks = pool.in_use();
    }
    EXPECT_LE(held * 100, in_blocks * 105) << power;
    EXPECT_EQ(pool.pageable(), 0);
  }
}

TEST_P(EitherPool, AllocatesNothingAfterWarmUp) {
  PinnedPool pool({.cap = kGiB}, source_);
  run_step(pool, layers(1025));
  const std::int64_t warm = pool.system_allocations();
  for (int step = 0; step < 20; ++step) run_step(pool, layers(1025));
  EXPECT_GT(warm, 0);
  EXPECT_EQ(pool.system_allocations(), warm);
}

TEST_P(EitherPool, LevelsOffOverStepsOfRandomLengths) {
  constexpr Bytes kLongest = 1025;
  constexpr Bytes kLargestStep = kLongest * 8 * 9 * 1024;
  for (int seed = 0; seed < 10; ++seed) {
    PinnedPool pool({.cap = 64 * kGiB}, source_);
    std::mt19937 random(seed);
    Bytes halfway = 0;
    for (int step = 0; step < 200; ++step) {
      run_step(pool, layers(64 + static_cast<Bytes>(random() % (kLongest - 63))));
      if (step == 99) halfway = pool.held();
    }
    EXPECT_LE(pool.held(), halfway + kLargestStep / 4) << seed;
    EXPECT_LE(pool.held(), 2 * kLargestStep) << seed;
  }
}

TEST_P(EitherPool, ServesAnyRequestUpToItsCapWhenIdle) {
  for (const Bytes cap : {Bytes{1}, Bytes{1000}, Bytes{4097}, kMiB, 3 * kMiB + 5}) {
    PinnedPool pool({.cap = cap, .largest_slab = 64 * kKiB}, source_);
    for (const Bytes size : {Bytes{1}, cap / 3 + 1, cap, cap / 2 + 1, cap - cap / 100, cap}) {
      const os::Span block = pool.acquire(size);
      EXPECT_EQ(block.size, size);
      std::memset(block.data, 1, round_up(size, 512));
      EXPECT_LE(pool.held(), cap);
      pool.release(block.data);
    }
    EXPECT_FALSE(pool.try_acquire(cap + 1));
  }
}

TEST_P(EitherPool, SplitsMergesAndTakesTheBestFit) {
  PinnedPool pool({.cap = 8 * kMiB}, source_);
  std::byte* const start = pool.acquire(8 * kMiB).data;
  pool.release(start);
  for (const Bytes size : {3, 1, 2, 2}) pool.acquire(size * kMiB);
  pool.release(start);
  pool.release(start + 4 * kMiB);
  EXPECT_EQ(pool.acquire(2 * kMiB).data, start + 4 * kMiB);
  for (const Bytes offset : {4, 3, 6}) pool.release(start + offset * kMiB);
  EXPECT_EQ(pool.acquire(8 * kMiB).data, start);
  EXPECT_EQ(pool.system_allocations(), 1);
}

TEST_P(EitherPool, KeepsBlocksApartUnderThreads) {
  constexpr Bytes kCap = 4 * kMiB + 100;
  PinnedPool pool({.cap = kCap, .largest_slab = kMiB}, source_);
  std::atomic<int> served = 0;
  const auto work = [&](int seed) {
    std::mt19937 random(seed);
    for (std::uint64_t round = 0; round < 1000; ++round) {
      if (round % 50 == 0) pool.trim();
      os::Span block;
      try {
        block = pool.acquire(8 + static_cast<Bytes>(random() % kMiB));
      } catch (const BudgetError&) {
        continue;
      }
      ++served;
      fill(block, round * 4 + seed);
      EXPECT_LE(source_ ? source_->pinned.load() : pool.held(), kCap);
      std::this_thread::yield();
      EXPECT_TRUE(holds(block, round * 4 + seed));
      pool.release(block.data, random() % 2 == 0 ? new_event() : nullptr);
    }
  };
  {
    std::vector<std::jthread> threads(4);
    for (int seed = 0; seed < 4; ++seed) threads[seed] = std::jthread(work, seed);
  }
  EXPECT_GT(served, 1000);
  EXPECT_EQ(pool.in_use(), 0);
  pool.release(pool.acquire(kCap).data);
  pool.trim();
  EXPECT_EQ(pool.held() + pool.pageable(), 0);
}

TEST(PinnedPool, LeavesTheLastBitUnderALargeCapUnusedRatherThanPageable) {
  PinnedPool pool({.cap = 256 * kMiB + 3 * kMiB, .least_ring = 8 * kMiB},
                  std::make_shared<FakeSource>());
  EXPECT_TRUE(pool.try_acquire(256 * kMiB));
  EXPECT_FALSE(pool.try_acquire(3 * kMiB));
  EXPECT_TRUE(pool.try_acquire(2 * kMiB));
  EXPECT_EQ(pool.pageable(), 0);
}

TEST(PinnedPool, BoundsSlabsButGivesALargerRequestItsOwn) {
  PinnedPool pool({.cap = kGiB, .largest_slab = 4 * kMiB}, std::make_shared<FakeSource>());
  pool.acquire(kMiB + 1);
  EXPECT_EQ(pool.held(), 4 * kMiB);
  pool.acquire(5 * kMiB);
  EXPECT_EQ(pool.held(), 12 * kMiB);
}

TEST(PinnedPool, PinsLittleAtATimeUntilWasteMatters) {
  PinnedPool pool({.cap = 32 * kMiB, .largest_early_slab = 2 * kMiB},
                  std::make_shared<FakeSource>());
  for (Bytes count = 1; count <= 8; ++count) {
    pool.acquire(kMiB + 1);
    EXPECT_EQ(pool.held(), count * 2 * kMiB);
  }
  pool.acquire(kMiB + 1);
  EXPECT_EQ(pool.held(), 32 * kMiB);
}

TEST(PinnedPool, AlignsBlocksWhenTheSourceDoesNot) {
  const auto source = std::make_shared<FakeSource>(kUnlimited, 64);
  PinnedPool pool({.cap = 64 * kMiB, .alignment = 4096}, source);
  for (const Bytes size : {kMiB, Bytes{1}, Bytes{4097}, 2 * kMiB}) {
    const os::Span block = pool.acquire(size);
    EXPECT_EQ(os::address_of(block.data) % 4096, 0);
    std::memset(block.data, 1, round_up(size, 4096));
  }
  EXPECT_EQ(source->pinned, pool.held());
}

TEST(PinnedPool, FallsBackWhenPinningFailsAndStillPrefersPinnedBlocks) {
  const auto source = std::make_shared<FakeSource>(kMiB);
  PinnedPool pool({.cap = 64 * kMiB}, source);
  const os::Span pinned = pool.acquire(512 * kKiB + 1);  // from a smaller slab than it wanted
  EXPECT_EQ(pool.pageable(), 0);
  const os::Span pageable = pool.acquire(600 * kKiB);
  EXPECT_EQ(pool.pageable(), 600 * kKiB);
  pool.release(pinned.data);
  pool.release(pageable.data);
  EXPECT_EQ(pool.acquire(600 * kKiB).data, pinned.data);
  pool.trim();
  EXPECT_EQ(pool.pageable(), 0);
  EXPECT_EQ(pool.held(), kMiB);
}

TEST(PinnedPool, GivesIdleSlabsBackRatherThanFallBack) {
  PinnedPool pool({.cap = 8 * kMiB}, std::make_shared<FakeSource>());
  pool.release(pool.acquire(2 * kMiB).data);
  pool.acquire(5 * kMiB);
  EXPECT_EQ(pool.pageable(), 0);
  EXPECT_EQ(pool.held(), 8 * kMiB);
}

TEST(PinnedPool, ReusesABlockOnlyAfterItsEventWhichItPollsOnceAScan) {
  PinnedPool pool({.cap = 4 * kMiB}, nullptr);
  const auto event = new_event();
  run_step(pool, {4 * kMiB});
  std::vector<os::Span> blocks(4);
  for (os::Span& block : blocks) block = pool.acquire(kMiB);
  for (const os::Span& block : blocks) pool.release(block.data, event);
  EXPECT_FALSE(pool.try_acquire(1));
  EXPECT_EQ(event->polls, 1);
  pool.trim();
  EXPECT_EQ(pool.held(), 4 * kMiB);
  event->passed = true;
  EXPECT_TRUE(pool.try_acquire(4 * kMiB));
  EXPECT_EQ(event->polls, 3);
  EXPECT_EQ(event->waits, 0);
  EXPECT_EQ(event.use_count(), 1);
}

TEST(PinnedPool, IgnoresAnAnswerFromBeforeABlockJoinedTheEvent) {
  PinnedPool pool({.cap = 2 * kMiB}, nullptr);
  const auto event = new_event();
  pool.release(pool.acquire(kMiB).data, event);
  const os::Span late = pool.acquire(kMiB);
  event->passed = true;
  event->on_poll = [&] { pool.release(late.data, event); };
  EXPECT_FALSE(pool.try_acquire(2 * kMiB));
}

TEST(PinnedPool, WaitsForTheOldestEventAndLetsOthersWorkMeanwhile) {
  PinnedPool pool({.cap = 3 * kMiB}, nullptr);
  const auto older = new_event();
  const auto newer = new_event();
  const os::Span first = pool.acquire(kMiB);
  pool.release(first.data, older);
  pool.release(pool.acquire(kMiB).data, newer);
  const os::Span third = pool.acquire(kMiB);
  older->on_wait = [&] {
    std::async(std::launch::async, [&] {
      pool.release(third.data);
      pool.trim();
      pool.acquire(kMiB);
    }).get();
  };
  EXPECT_EQ(pool.acquire(kMiB).data, first.data);
  EXPECT_EQ(older->waits, 1);
  EXPECT_EQ(newer->waits, 0);
}

TEST(PinnedPool, RefusesWithTheNumbersAndWithoutAUselessWait) {
  PinnedPool pool({.cap = 4 * kMiB}, nullptr);
  const auto event = new_event();
  pool.acquire(2 * kMiB);
  pool.release(pool.acquire(kMiB).data, event);
  try {
    pool.acquire(2 * kMiB + 1);
    FAIL();
  } catch (const BudgetError& error) {
    for (const Bytes size : {2 * kMiB + 1, 3 * kMiB, 4 * kMiB}) {
      EXPECT_NE(std::strstr(error.what(), std::to_string(size).c_str()), nullptr) << error.what();
    }
  }
  EXPECT_EQ(event->waits, 0);
}

TEST(PinnedPool, RefusesBadArguments) {
  EXPECT_THROW(PinnedPool({.cap = -1}, nullptr), std::invalid_argument);
  EXPECT_THROW(PinnedPool({.alignment = 48}, nullptr), std::invalid_argument);
  PinnedPool pool({.cap = kMiB}, nullptr);
  EXPECT_THROW(pool.acquire(0), std::invalid_argument);
  EXPECT_THROW(pool.acquire(std::numeric_limits<Bytes>::max()), BudgetError);
  const os::Span freed = pool.acquire(1024);
  const os::Span pending = pool.acquire(1024);
  const os::Span live = pool.acquire(1024);
  pool.release(freed.data);
  pool.release(pending.data, new_event());
  for (const std::byte* data : {freed.data, pending.data, live.data + 512, live.end()}) {
    EXPECT_THROW(pool.release(data), std::logic_error);
  }
  EXPECT_EQ(pool.in_use(), 1024);
}

TEST(PinnedPool, OutlivesABrokenEventWithoutReusingItsBlock) {
  PinnedPool pool({.cap = 2 * kMiB}, nullptr);
  const auto broken = new_event();
  broken->on_poll = broken->on_wait = break_down;
  pool.release(pool.acquire(kMiB).data, broken);
  EXPECT_THROW(pool.acquire(kMiB), std::out_of_range);
  const os::Span other = pool.acquire(kMiB);
  pool.release(other.data, new_event());
  EXPECT_THROW(pool.acquire(kMiB), std::out_of_range);
  EXPECT_EQ(pool.acquire(kMiB).data, other.data);
  EXPECT_EQ(pool.in_use(), kMiB);
}

TEST(PinnedPool, KeepsItsAccountsWhenTheSystemOrTheCallbackFails) {
  PinnedPool pool({.cap = 2 * kMiB, .before_free = break_down}, nullptr);
  for (const int skip : {0, 1}) {
    const Fault fault(os::Call::kMap, ENOMEM, skip);
    EXPECT_THROW(pool.acquire(kMiB), BudgetError);
    EXPECT_EQ(pool.held(), 0);
  }
  run_step(pool, {kMiB});
  EXPECT_THROW(pool.acquire(2 * kMiB), std::out_of_range);
  EXPECT_EQ(pool.held(), kMiB);
  pool.acquire(kMiB);
  EXPECT_EQ(pool.system_allocations(), 1);
}

TEST(PinnedPool, CallsBackAndWaitsBeforeSlabsGo) {
  const auto source = std::make_shared<FakeSource>();
  const auto event = new_event();
  std::vector<Bytes> seen;
  std::shared_ptr<std::byte> kept;
  {
    PinnedPool pool({.cap = 2 * kMiB, .before_free = [&] { seen.push_back(source->pinned); }},
                    source);
    pool.trim();
    run_step(pool, {kMiB});
    run_step(pool, {2 * kMiB});
    pool.trim();
    const os::Span block = pool.acquire(64 * kKiB);
    kept = pool.keep_alive(block.data);
    pool.release(block.data, event);
  }
  EXPECT_EQ(seen, (std::vector{kMiB, 2 * kMiB, 64 * kKiB}));
  EXPECT_EQ(event->waits, 1);
  EXPECT_EQ(source->pinned, 64 * kKiB);
  kept.reset();
  EXPECT_EQ(source->pinned, 0);
}

}  // namespace
}  // namespace ebbtide
