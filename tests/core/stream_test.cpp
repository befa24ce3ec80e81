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

}  // namespace
}  // namespace ebbtide
