#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>
#include <thread>

#include "transfer/event.h"

namespace ebbtide {

// Runs work in order on a thread of its own, which starts with the first submission.
class Stream {
 public:
  explicit Stream(const char* name) : name_(name) {}
  // Finishes the queued work.
  ~Stream();

  // Urgent work goes ahead of all that has not started.
  enum class Urgency { kInOrder, kUrgent };
  EventPtr submit(std::function<void()> work, Urgency urgency = Urgency::kInOrder);

 private:
  class Job;
  void run();

  const char* name_;
  std::mutex mutex_;
  std::condition_variable wake_;
  std::deque<std::shared_ptr<Job>> queue_;
  bool stopping_ = false;
  std::thread thread_;
};

}  // namespace ebbtide
