#include "os/work_queue.h"

#include <gtest/gtest.h>

#include <future>

namespace ebbtide {
namespace {

TEST(WorkQueue, RunsUrgentWorkFirstAndSkipsWhatWasWithdrawn) {
  WorkQueue stream("test");
  std::promise<void> started;
  std::promise<void> release;
  const CompletionPtr running = stream.submit([&] {
    started.set_value();
    release.get_future().wait();
  });
  started.get_future().wait();

  std::string order;
  const CompletionPtr withdrawn = stream.submit([&] { order += "w"; });
  const CompletionPtr last = stream.submit([&] { order += "l"; });
  stream.submit([&] { order += "u"; }, WorkQueue::Urgency::kUrgent);
  EXPECT_FALSE(running->cancel());
  EXPECT_TRUE(withdrawn->cancel());
  EXPECT_FALSE(last->done());
  release.set_value();
  last->wait();
  EXPECT_EQ(order, "ul");
}

TEST(WorkQueue, ThrowsAnErrorAtTheWaitAndCarriesOn) {
  WorkQueue stream("test");
  const CompletionPtr failed = stream.submit([] { throw std::out_of_range("no"); });
  EXPECT_NO_THROW(stream.submit([] {})->wait());
  EXPECT_THROW(failed->wait(), std::out_of_range);
}

// Notes each batch as its items' sizes, and fails those of size 1.
WorkQueue::Batching noting(std::string& batches, Seconds linger) {
  const auto run = [&batches](std::span<WorkQueue::Item> items) {
    for (WorkQueue::Item& item : items) {
      batches += std::to_string(item.size);
      if (item.size == 1) item.error = std::make_exception_ptr(std::out_of_range("no"));
    }
    batches += " ";
  };
  return {.size = 20, .linger = linger, .run = run};
}

void poll(const CompletionPtr& event) {
  while (!event->done()) std::this_thread::yield();
}

TEST(WorkQueue, BatchesItemsOfOneKeyOnceSomeoneWaits) {
  std::string batches;
  WorkQueue stream("test", noting(batches, 1e6));
  const CompletionPtr good = stream.submit({.size = 2});
  const CompletionPtr other = stream.submit({.size = 3, .key = 1});
  const CompletionPtr bad = stream.submit({.size = 1});
  EXPECT_TRUE(stream.submit({.size = 4})->cancel());
  other->wait();
  EXPECT_EQ(batches, "21 3 ");
  EXPECT_NO_THROW(good->wait());
  EXPECT_THROW(bad->wait(), std::out_of_range);
}

TEST(WorkQueue, StopsLingeringForAFullBatchUrgencyOtherWorkAndItsEnd) {
  std::string batches;
  CompletionPtr last;
  {
    WorkQueue stream("test", noting(batches, 1e6));
    const CompletionPtr first = stream.submit({.size = 9});
    stream.submit({.size = 8});
    stream.submit({.size = 7});
    poll(first);
    poll(stream.submit({.size = 6}, WorkQueue::Urgency::kUrgent));
    stream.submit({.size = 5});
    poll(stream.submit([] {}));
    last = stream.submit({.size = 4});
  }
  last->wait();
  EXPECT_EQ(batches, "98 67 5 4 ");
}

TEST(WorkQueue, AnItemThatNobodyWaitsForGoesInTheEnd) {
  std::string batches;
  WorkQueue stream("test", noting(batches, 0.001));
  poll(stream.submit({.size = 2}));
  EXPECT_EQ(batches, "2 ");
}

}  // namespace
}  // namespace ebbtide
