#include <thread>

#include "engine/hints/backward_prefetch_queue.h"
#include "engine/hints/spare_budget.h"
#include "rigs.h"

namespace ebbtide {
namespace {

std::vector<HintId> ids(std::initializer_list<std::uint64_t> numbers) {
  std::vector<HintId> hints;
  for (const std::uint64_t number : numbers) hints.push_back(HintId{number});
  return hints;
}

// Hint n is one byte that node 10 n needs, and regions have two hints each.
BackwardPrefetchQueue queue_of(std::uint64_t count) {
  BackwardPrefetchQueue queue;
  for (std::uint64_t n = 1; n <= count; ++n) {
    queue.add({HintId{n}, RegionId{(n + 1) / 2}, 1, 10 * n, 10 * n});
  }
  return queue;
}

TEST(BackwardPrefetchQueue, LooksOneRegionAhead) {
  BackwardPrefetchQueue queue = queue_of(8);
  EXPECT_EQ(queue.reach(80, 100).called, ids({8, 7, 6, 5}));
  EXPECT_EQ(queue.reach(70, 100).called, ids({}));
  const BackwardPrefetchQueue::Change change = queue.reach(60, 100);
  EXPECT_EQ(change.passed, ids({7}));
  EXPECT_EQ(change.called, ids({4, 3}));
}

TEST(BackwardPrefetchQueue, LooksNoFurtherThanItsWindow) {
  BackwardPrefetchQueue queue = queue_of(8);
  EXPECT_EQ(queue.reach(80, 1).called, ids({8, 7}));
  EXPECT_EQ(queue.reach(70, 1).called, ids({6}));
}

TEST(BackwardPrefetchQueue, CancelsWhatAPassDidNotReach) {
  BackwardPrefetchQueue queue = queue_of(8);
  queue.reach(40, 1);
  const BackwardPrefetchQueue::Change change = queue.reach(80, 1);
  EXPECT_EQ(change.cancelled, ids({4, 3}));
  EXPECT_EQ(change.called, ids({8, 7}));
}

TEST(BackwardPrefetchQueue, CallsWiredHintsWhenItIsToldTo) {
  BackwardPrefetchQueue queue = queue_of(8);
  queue.call_at(10, 20, 75);
  queue.remove(HintId{7});
  EXPECT_EQ(queue.reach(80, 100).called, ids({8}));
  EXPECT_EQ(queue.reach(75, 0).called, ids({1, 2}));
}

TEST(SpareBudget, GrantsWhatTheLastStepLeftAndTakesItBack) {
  SpareBudget spare_budget;
  const auto step = [&](Bytes unused) {
    Bytes granted = 0;
    for (int i = 0; i < 100; ++i) granted += spare_budget.grant(10) ? 10 : 0;
    spare_budget.end_step(unused - granted, 800);
    return granted;
  };
  EXPECT_EQ(step(500), 0);
  EXPECT_EQ(step(520), 400);
  EXPECT_EQ(step(300), 400);
  EXPECT_EQ(step(300), 200);
}

TEST(ManualSwapper, ServesThreadsThatHintCommandAndRemove) {
  CpuRig rig;
  std::atomic<NodeNumber> last_node = 0;
  const auto swap = [&](const Tensor& tensor, GroupId group) {
    const NodeNumber node = ++last_node;
    const HintId id = rig.engine().add_hint(tensor.operand(), {.policy = SavePolicy::kSwap,
                                                               .region = RegionId{node},
                                                               .group = group,
                                                               .node = node,
                                                               .even_if_shared = true});
    rig.engine().with_hints(
        [&](ManualSwapper& all) { all.end_region(RegionId{node}, node, node); });
    return id;
  };
  const auto work = [&](std::uint64_t thread) {
    for (std::uint64_t round = 0; round < 10; ++round) {
      const GroupId group{round % 2 * thread};
      std::vector<Tensor> saved{rig.run({}, kMiB, round)};
      std::vector<HintId> hints;
      for (std::uint64_t i = 1; i < 8; ++i) {
        hints.push_back(swap(saved.back(), group));
        saved.push_back(rig.run({saved.back()}, kMiB, 100 * thread + i));
      }
      rig.command(GroupId{thread}, static_cast<ManualSwapper::Command>(round / 2));
      for (; !saved.empty(); saved.pop_back()) {
        rig.engine().reach({.node = saved.size() + 14 * round});
        rig.free(rig.run({saved.back()}, kMiB, 0));
        if (saved.size() == 4) {
          rig.engine().with_hints([&](ManualSwapper& all) {
            for (const HintId hint : hints) all.remove(hint);
          });
        }
        rig.engine().check_invariants();
        rig.free(saved.back());
      }
    }
  };
  {
    const std::jthread other(work, 1);
    work(2);
  }
  EXPECT_GT(rig.counters().swapped_out_bytes, 0);
  rig.expect_empty();
}

}  // namespace
}  // namespace ebbtide
