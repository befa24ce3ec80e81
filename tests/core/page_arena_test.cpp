#include "backends/cpu/pages/page_arena.h"

#include <random>

#include "support.h"

namespace ebbtide {
namespace {

Bytes held(const PageArena& arena) {
  return arena.with_held([](Bytes bytes) { return bytes; });
}

TEST(PageArena, ServesARepeatedSizeWithNoSystemCall) {
  PageArena arena;
  arena.set_cap(64 * kMiB);
  arena.give(arena.take(5 * kMiB));
  const Fault fault(os::Call::kMap, ENOMEM);
  EXPECT_EQ(resident_bytes(arena.take(5 * kMiB).span()), 5 * kMiB);
}

TEST(PageArena, RoundsNoSizeBeyondAPage) {
  PageArena arena;
  const Frames frames = arena.take(2 * kMiB + os::page_size());
  EXPECT_EQ(held(arena), 2 * kMiB + os::page_size());
}

TEST(PageArena, JoinsIdlePagesOfOtherSizes) {
  PageArena arena;
  arena.set_cap(8 * kMiB);
  Frames first = arena.take(4 * kMiB);
  Frames second = arena.take(4 * kMiB);
  fill(first.span(), 1);
  fill(second.span(), 1);
  arena.give(std::move(first));
  arena.give(std::move(second));

  const Frames joined = arena.take(8 * kMiB);
  EXPECT_TRUE(holds(joined.span().part(0, 4 * kMiB), 1));
  EXPECT_TRUE(holds(joined.span().part(4 * kMiB, 4 * kMiB), 1));
  EXPECT_EQ(held(arena), 8 * kMiB);
}

TEST(PageArena, StaysUnderItsCapAndKeepsFramesApart) {
  constexpr Bytes kCap = 40 * kMiB;
  PageArena arena;
  arena.set_cap(kCap);
  std::mt19937 random(1);
  std::vector<std::pair<Frames, int>> live;
  for (int round = 0; round < 1500; ++round) {
    const Bytes size =
        os::page_size() * static_cast<Bytes>(1 + random() % (round % 2 ? 300 : 2000));
    while (!live.empty() && (arena.in_use() + size > kCap || random() % 4 == 0)) {
      std::swap(live[random() % live.size()], live.back());
      ASSERT_TRUE(holds(live.back().first.span(), live.back().second));
      arena.give(std::move(live.back().first));
      live.pop_back();
    }
    const Fault fault(os::Call::kMove, ENOMEM, 0, round % 50 == 0 ? 1 : 0);
    const os::Span span = live.emplace_back(arena.take(size), round).first.span();
    ASSERT_EQ(resident_bytes(span), size);
    fill(span, round);
    ASSERT_LE(held(arena), kCap);
    // Three pieces a tail, however long pages have been recycled.
    const auto with_tails = std::ssize(live) * 3 + arena.in_use() / os::kHugePage;
    if (round % 100 == 99) {
      arena.release_idle();
      ASSERT_LE(Frames::total_pieces(), with_tails);
    }
  }
  for (auto& [frames, seed] : live) arena.give(std::move(frames));
  arena.release_idle();
  EXPECT_EQ(held(arena), 0);
  EXPECT_EQ(Frames::total_pieces(), 0);
}

}  // namespace
}  // namespace ebbtide
