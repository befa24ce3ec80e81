#include "os/work_queue.h"

#include <atomic>
#include <condition_variable>
#include <list>
#include <mutex>
#include <optional>

#include "base/abandoning.h"
#include "os/helper_thread.h"

namespace ebbtide {
namespace {

// How far down the queue a batch looks for members.
constexpr int kLookAhead = 256;

}  // namespace

// The jobs that have not started. The mutex also covers their state.
struct WorkQueue::Queue {
  using Place = std::list<std::shared_ptr<Job>>::iterator;
  std::shared_ptr<Job> take(Place place);

  std::mutex mutex;
  std::condition_variable wake;
  std::condition_variable finished;
  std::list<std::shared_ptr<Job>> jobs;
  Bytes size = 0;   // of the items
  int hurried = 0;  // jobs that nothing may linger in front of
  bool stopping = false;
};

class WorkQueue::Job final : public Completion {
 public:
  explicit Job(std::shared_ptr<Queue> queue) : queue_(std::move(queue)) {}

  bool done() const override { return ended; }
  Interval ran() const override { return time; }

  void wait() override {
    std::unique_lock lock(queue_->mutex);
    hurry();
    queue_->finished.wait(lock, [&] { return done(); });
    if (item.error) std::rethrow_exception(std::exchange(item.error, nullptr));
  }

  bool wait_for(Seconds patience) override {
    std::unique_lock lock(queue_->mutex);
    hurry();
    return queue_->finished.wait_for(lock, std::chrono::duration<Seconds>(patience),
                                     [&] { return done(); });
  }

  void abandon() override { abandoned = true; }

  bool cancel() override {
    const std::lock_guard lock(queue_->mutex);
    if (!place) return false;
    queue_->take(*place);
    ended = true;
    queue_->finished.notify_all();
    return true;
  }

  std::function<void()> work;  // empty for an item
  Item item;                   // holds the error of either kind
  const Seconds submitted = now();
  std::optional<Queue::Place> place;  // while it is queued
  bool hurried = false;
  Interval time;  // set before `ended`
  std::atomic<bool> ended{false};
  std::atomic<bool> abandoned{false};

 private:
  void hurry() {
    if (place && !std::exchange(hurried, true) && queue_->hurried++ == 0) queue_->wake.notify_one();
  }

  const std::shared_ptr<Queue> queue_;
};

std::shared_ptr<WorkQueue::Job> WorkQueue::Queue::take(Place place) {
  std::shared_ptr<Job> job = std::move(*place);
  jobs.erase(place);
  job->place.reset();
  size -= job->item.size;
  if (job->hurried) --hurried;
  return job;
}

WorkQueue::WorkQueue(const char* name) : WorkQueue(name, {}) {}

WorkQueue::WorkQueue(const char* name, Batching batching)
    : name_(name), batching_(std::move(batching)), queue_(std::make_shared<Queue>()) {}

WorkQueue::~WorkQueue() {
  {
    const std::lock_guard lock(queue_->mutex);
    queue_->stopping = true;
  }
  queue_->wake.notify_one();
  if (thread_.joinable()) thread_.join();
}

CompletionPtr WorkQueue::submit(std::function<void()> work, Urgency urgency) {
  auto job = std::make_shared<Job>(queue_);
  job->work = std::move(work);
  job->hurried = true;
  return enqueue(std::move(job), urgency);
}

CompletionPtr WorkQueue::submit(Item item, Urgency urgency) {
  auto job = std::make_shared<Job>(queue_);
  job->item = std::move(item);
  job->hurried = urgency == Urgency::kUrgent;
  return enqueue(std::move(job), urgency);
}

CompletionPtr WorkQueue::enqueue(std::shared_ptr<Job> job, Urgency urgency) {
  Queue& queue = *queue_;
  std::unique_lock lock(queue.mutex);
  if (!thread_.joinable()) thread_ = std::thread([this] { run(); });
  job->place =
      queue.jobs.insert(urgency == Urgency::kUrgent ? queue.jobs.begin() : queue.jobs.end(), job);
  queue.size += job->item.size;
  if (job->hurried) ++queue.hurried;
  // Each wake-up takes a core from the computation, so a lingering thread is left asleep.
  const bool news = queue.jobs.size() == 1 || job->hurried || queue.size >= batching_.size;
  lock.unlock();
  if (news) queue.wake.notify_one();
  return job;
}

void WorkQueue::run() {
  become_helper_thread(name_);
  for (Batch batch = await_batch(); !batch.empty(); batch = await_batch()) {
    const Seconds start = now();
    abandon_flag = batch.size() == 1 ? &batch.front()->abandoned : nullptr;
    perform(batch);
    abandon_flag = nullptr;
    const Interval time{start, now()};
    for (const auto& job : batch) job->time = time;
    {
      const std::lock_guard lock(queue_->mutex);
      for (const auto& job : batch) job->ended = true;
    }
    queue_->finished.notify_all();
    batch.clear();
  }
}

// Empty once the stream has stopped.
WorkQueue::Batch WorkQueue::await_batch() {
  Queue& queue = *queue_;
  std::unique_lock lock(queue.mutex);
  while (true) {
    queue.wake.wait(lock, [&] { return queue.stopping || !queue.jobs.empty(); });
    if (queue.jobs.empty()) return {};
    if (queue.stopping || queue.hurried > 0 || queue.size >= batching_.size) break;
    const Seconds left = queue.jobs.front()->submitted + batching_.linger - now();
    if (left <= 0) break;
    queue.wake.wait_for(lock, std::chrono::duration<Seconds>(left));
  }

  Batch batch{queue.take(queue.jobs.begin())};
  const Job& first = *batch.front();
  if (first.work) return batch;
  Bytes room = batching_.size - first.item.size;
  auto next = queue.jobs.begin();
  for (int seen = 0; seen < kLookAhead && next != queue.jobs.end(); ++seen) {
    const auto place = next++;
    const Job& job = **place;
    if (job.work || job.item.key != first.item.key) continue;
    if (job.item.size > room) break;
    room -= job.item.size;
    batch.push_back(queue.take(place));
  }
  return batch;
}

void WorkQueue::perform(const Batch& batch) const noexcept try {
  if (batch.front()->work) return batch.front()->work();
  std::vector<Item> items;
  items.reserve(batch.size());
  for (const auto& job : batch) items.push_back(job->item);
  batching_.run(items);
  for (std::size_t i = 0; i < items.size(); ++i) batch[i]->item.error = std::move(items[i].error);
} catch (...) {
  for (const auto& job : batch) job->item.error = std::current_exception();
}

}  // namespace ebbtide
