#include "transfer/stream.h"

#include <gtest/gtest.h>

#include <future>

namespace ebbtide {
namespace {

TEST(Stream, RunsUrgentWorkFirstAndSkipsWhatWasWithdrawn) {
  Stream stream("test");
  std::promise<void> started;
  std::promise<void> release;
  const EventPtr running = stream.submit([&] {
    started.set_value();
    release.get_future().wait();
  });
  started.get_future().wait();

  std::string order;
  const EventPtr withdrawn = stream.submit([&] { order += "w"; });
  const EventPtr last = stream.submit([&] { order += "l"; });
  stream.submit([&] { order += "u"; }, Stream::Urgency::kUrgent);
  EXPECT_FALSE(running->cancel());
  EXPECT_TRUE(withdrawn->cancel());
  EXPECT_FALSE(last->done());
  release.set_value();
  last->wait();
  EXPECT_EQ(order, "ul");
}

TEST(Stream, ThrowsAnErrorAtTheWaitAndCarriesOn) {
  Stream stream("test");
  const EventPtr failed = stream.submit([] { throw std::out_of_range("no"); });
  EXPECT_NO_THROW(stream.submit([] {})->wait());
  EXPECT_THROW(failed->wait(), std::out_of_range);
}

// Notes each batch as its items' sizes, and fails those of size 1.
Stream::Batching noting(std::string& batches, Seconds linger) {
  const auto run = [&batches](std::span<Stream::Item> items) {
    for (Stream::Item& item : items) {
      batches += std::to_string(item.size);
      if (item.size == 1) item.error = std::make_exception_ptr(std::out_of_range("no"));
    }
    batches += " ";
  };
  return {.size = 20, .linger = linger, .run = run};
}

void poll(const EventPtr& event) {
  while (!event->done()) std::this_thread::yield();
}

TEST(Stream, BatchesItemsOfOneKeyOnceSomeoneWaits) {
  std::string batches;
  Stream stream("test", noting(batches, 1e6));
  const EventPtr good = stream.submit({.size = 2});
  const EventPtr other = stream.submit({.size = 3, .key = 1});
  const EventPtr bad = stream.submit({.size = 1});
  EXPECT_TRUE(stream.submit({.size = 4})->cancel());
  other->wait();
  EXPECT_EQ(batches, "21 3 ");
  EXPECT_NO_THROW(good->wait());
  EXPECT_THROW(bad->wait(), std::out_of_range);
}

TEST(Stream, StopsLingeringForAFullBatchUrgencyOtherWorkAndItsEnd) {
  std::string batches;
  EventPtr last;
  {
    Stream stream("test", noting(batches, 1e6));
    const EventPtr first = stream.submit({.size = 9});
    stream.submit({.size = 8});
    stream.submit({.size = 7});
    poll(first);
    poll(stream.submit({.size = 6}, Stream::Urgency::kUrgent));
    stream.submit({.size = 5});
    poll(stream.submit([] {}));
    last = stream.submit({.size = 4});
  }
  last->wait();
  EXPECT_EQ(batches, "98 67 5 4 ");
}

TEST(Stream, AnItemThatNobodyWaitsForGoesInTheEnd) {
  std::string batches;
  Stream stream("test", noting(batches, 0.001));
  poll(stream.submit({.size = 2}));
  EXPECT_EQ(batches, "2 ");
}

}  // namespace
}  // namespace ebbtide
