#include <thread>

#include "engine/hints/backward_prefetch_queue.h"
#include "engine/hints/spare_budget.h"
#include "runtime_fixture.h"

namespace ebbtide {
namespace {

std::vector<HintId> ids(std::initializer_list<std::uint64_t> numbers) {
  std::vector<HintId> orders;
  for (const std::uint64_t number : numbers) orders.push_back(HintId{number});
  return orders;
}

// Order n is one byte that node 10 n needs, and regions have two orders each.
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

TEST(BackwardPrefetchQueue, LetsGoOfWhatAPassDidNotReach) {
  BackwardPrefetchQueue queue = queue_of(8);
  queue.reach(40, 1);
  const BackwardPrefetchQueue::Change change = queue.reach(80, 1);
  EXPECT_EQ(change.let_go, ids({4, 3}));
  EXPECT_EQ(change.called, ids({8, 7}));
}

TEST(BackwardPrefetchQueue, CallsWiredOrdersWhenItIsToldTo) {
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

class OrdersTest : public RuntimeTest {
 protected:
  HintId order(const Tensor& tensor, SavePolicy policy, GroupId group = GroupId::kNone) {
    const NodeNumber node = ++last_node_;
    const HintId id = runtime.give({tensor.bytes, tensor.bytes.data}, {.policy = policy,
                                                                       .region = RegionId{node},
                                                                       .group = group,
                                                                       .node = node,
                                                                       .even_if_shared = true});
    runtime.end_region(RegionId{node}, node, node);
    return id;
  }

  Counters counters() { return runtime.stats(*session).total; }

 private:
  std::atomic<NodeNumber> last_node_ = 0;
};

TEST_F(OrdersTest, MovesAGroupWhenToldAlthoughThereIsRoom) {
  const Tensor tensor = run({}, kMiB, 1);
  order(tensor, SavePolicy::kSwap, GroupId{1});
  runtime.command(GroupId{2}, ManualSwapper::Command::kWaitOffload);
  EXPECT_EQ(counters().swapped_out_bytes, 0);
  runtime.command(GroupId{1}, ManualSwapper::Command::kWaitOffload);
  EXPECT_EQ(runtime.stats(*session).resident_bytes, 0);
  runtime.command(GroupId{1}, ManualSwapper::Command::kWaitLoad);
  EXPECT_EQ(runtime.stats(*session).resident_bytes, kMiB);
  EXPECT_TRUE(holds(tensor.bytes, 1));
  free(tensor);
  expect_empty();
}

TEST_F(OrdersTest, EvictsWhatMustBeKeptOnlyForTheBudget) {
  const Tensor kept = run({}, 4 * kMiB, 1);
  order(kept, SavePolicy::kKeep);
  step(30);
  const Bytes loaded = counters().swapped_in_bytes;
  free(run({kept}, kMiB, 2));
  EXPECT_EQ(counters().swapped_in_bytes, loaded);
  free(run({}, kLimit - kMiB, 3));
  free(run({kept}, kMiB, 2));
  EXPECT_EQ(counters().swapped_in_bytes, loaded + 4 * kMiB);
  free(kept);
}

TEST_F(OrdersTest, ServesThreadsThatOrderCommandAndWithdraw) {
  const auto work = [&](std::uint64_t thread) {
    for (std::uint64_t round = 0; round < 10; ++round) {
      const GroupId group{round % 2 * thread};
      std::vector<Tensor> saved{run({}, kMiB, round)};
      std::vector<HintId> orders;
      for (std::uint64_t i = 1; i < 8; ++i) {
        orders.push_back(order(saved.back(), SavePolicy::kSwap, group));
        saved.push_back(run({saved.back()}, kMiB, 100 * thread + i));
      }
      runtime.command(GroupId{thread}, static_cast<ManualSwapper::Command>(round / 2));
      for (; !saved.empty(); saved.pop_back()) {
        runtime.reach({.node = saved.size() + 14 * round});
        free(run({saved.back()}, kMiB, 0));
        if (saved.size() == 4) runtime.withdraw(orders, true);
        free(saved.back());
      }
    }
  };
  {
    const std::jthread other(work, 1);
    work(2);
  }
  EXPECT_GT(counters().swapped_out_bytes, 0);
  expect_empty();
}

}  // namespace
}  // namespace ebbtide
