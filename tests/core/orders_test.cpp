#include <thread>

#include "runtime/agenda.h"
#include "runtime/leeway.h"
#include "runtime_fixture.h"

namespace ebbtide {
namespace {

std::vector<OrderId> ids(std::initializer_list<std::uint64_t> numbers) {
  std::vector<OrderId> orders;
  for (const std::uint64_t number : numbers) orders.push_back(OrderId{number});
  return orders;
}

// Order n is one byte that node 10 n needs, and regions have two orders each.
Agenda agenda_of(std::uint64_t count) {
  Agenda agenda;
  for (std::uint64_t n = 1; n <= count; ++n) {
    agenda.add({OrderId{n}, RegionId{(n + 1) / 2}, 1, 10 * n, 10 * n});
  }
  return agenda;
}

TEST(Agenda, LooksOneRegionAhead) {
  Agenda agenda = agenda_of(8);
  EXPECT_EQ(agenda.reach(80, 100).called, ids({8, 7, 6, 5}));
  EXPECT_EQ(agenda.reach(70, 100).called, ids({}));
  const Agenda::Change change = agenda.reach(60, 100);
  EXPECT_EQ(change.passed, ids({7}));
  EXPECT_EQ(change.called, ids({4, 3}));
}

TEST(Agenda, LooksNoFurtherThanItsWindow) {
  Agenda agenda = agenda_of(8);
  EXPECT_EQ(agenda.reach(80, 1).called, ids({8, 7}));
  EXPECT_EQ(agenda.reach(70, 1).called, ids({6}));
}

TEST(Agenda, LetsGoOfWhatAPassDidNotReach) {
  Agenda agenda = agenda_of(8);
  agenda.reach(40, 1);
  const Agenda::Change change = agenda.reach(80, 1);
  EXPECT_EQ(change.let_go, ids({4, 3}));
  EXPECT_EQ(change.called, ids({8, 7}));
}

TEST(Agenda, CallsWiredOrdersWhenItIsToldTo) {
  Agenda agenda = agenda_of(8);
  agenda.call_at(10, 20, 75);
  agenda.remove(OrderId{7});
  EXPECT_EQ(agenda.reach(80, 100).called, ids({8}));
  EXPECT_EQ(agenda.reach(75, 0).called, ids({1, 2}));
}

TEST(Leeway, GrantsWhatTheLastStepLeftAndTakesItBack) {
  Leeway leeway;
  const auto step = [&](Bytes unused) {
    Bytes granted = 0;
    for (int i = 0; i < 100; ++i) granted += leeway.grant(10) ? 10 : 0;
    leeway.end_step(unused - granted, 800);
    return granted;
  };
  EXPECT_EQ(step(500), 0);
  EXPECT_EQ(step(520), 400);
  EXPECT_EQ(step(300), 400);
  EXPECT_EQ(step(300), 200);
}

class OrdersTest : public RuntimeTest {
 protected:
  OrderId order(const Tensor& tensor, Wish wish, GroupId group = GroupId::kNone) {
    const NodeNumber node = ++last_node_;
    const OrderId id = runtime.give({tensor.bytes, tensor.bytes.data}, {.wish = wish,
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
  order(tensor, Wish::kSwap, GroupId{1});
  runtime.command(GroupId{2}, Orders::Command::kWaitOffload);
  EXPECT_EQ(counters().swapped_out_bytes, 0);
  runtime.command(GroupId{1}, Orders::Command::kWaitOffload);
  EXPECT_EQ(runtime.stats(*session).resident_bytes, 0);
  runtime.command(GroupId{1}, Orders::Command::kWaitLoad);
  EXPECT_EQ(runtime.stats(*session).resident_bytes, kMiB);
  EXPECT_TRUE(holds(tensor.bytes, 1));
  free(tensor);
  expect_empty();
}

TEST_F(OrdersTest, EvictsWhatMustBeKeptOnlyForTheBudget) {
  const Tensor kept = run({}, 4 * kMiB, 1);
  order(kept, Wish::kKeep);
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
      std::vector<OrderId> orders;
      for (std::uint64_t i = 1; i < 8; ++i) {
        orders.push_back(order(saved.back(), Wish::kSwap, group));
        saved.push_back(run({saved.back()}, kMiB, 100 * thread + i));
      }
      runtime.command(GroupId{thread}, static_cast<Orders::Command>(round / 2));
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
