#pragma once

#include <exception>
#include <functional>
#include <memory>
#include <span>
#include <thread>
#include <vector>

#include "base/completion.h"
#include "base/units.h"

namespace ebbtide {

// Runs work in order on a thread of its own, which starts with the first submission.
class WorkQueue {
 public:
  // Work that costs less in company. When its turn comes, it takes along the queued items of its
  // key, as many as fit in a batch. Until then each can be withdrawn.
  struct Item {
    void* subject = nullptr;
    Bytes size = 0;
    Bytes key = 0;
    std::exception_ptr error{};  // for `run` to set
  };
  struct Batching {
    Bytes size = 0;
    // How long an item waits for company. It does not if a batch's worth is queued, or if anything
    // that is queued is urgent, is waited for, or is not an item.
    Seconds linger = 0;
    // What it throws is the error of every item.
    std::function<void(std::span<Item>)> run;
  };

  explicit WorkQueue(const char* name);
  WorkQueue(const char* name, Batching batching);
  // Finishes the queued work.
  ~WorkQueue();

  // Urgent work goes ahead of all that has not started.
  enum class Urgency { kInOrder, kUrgent };
  CompletionPtr submit(std::function<void()> work, Urgency urgency = Urgency::kInOrder);
  // Only on a stream that was given a Batching.
  CompletionPtr submit(Item item, Urgency urgency = Urgency::kInOrder);

 private:
  class Job;
  struct Queue;
  using Batch = std::vector<std::shared_ptr<Job>>;

  CompletionPtr enqueue(std::shared_ptr<Job> job, Urgency urgency);
  void run();
  Batch await_batch();
  void perform(const Batch& batch) const noexcept;

  const char* name_;
  const Batching batching_;
  const std::shared_ptr<Queue> queue_;  // shared with the events, which may outlive the stream
  std::thread thread_;
};

}  // namespace ebbtide
