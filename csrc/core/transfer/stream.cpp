#include "transfer/stream.h"

#include <atomic>

#include "memory/os.h"

namespace ebbtide {

class Stream::Job final : public Event {
 public:
  explicit Job(std::function<void()> work) : work_(std::move(work)) {}

  bool done() const override { return done_; }

  void wait() override {
    std::unique_lock lock(mutex_);
    finished_.wait(lock, [&] { return done(); });
    if (error_) std::rethrow_exception(std::exchange(error_, nullptr));
  }

  bool cancel() override {
    if (claimed_.exchange(true)) return false;
    done_ = true;
    return true;
  }

  void run() {
    if (claimed_.exchange(true)) return;
    try {
      work_();
    } catch (...) {
      error_ = std::current_exception();
    }
    const std::lock_guard lock(mutex_);
    done_ = true;
    finished_.notify_all();
  }

 private:
  std::function<void()> work_;
  std::atomic<bool> claimed_{false};
  std::atomic<bool> done_{false};
  std::exception_ptr error_;
  std::mutex mutex_;
  std::condition_variable finished_;
};

Stream::~Stream() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  wake_.notify_one();
  if (thread_.joinable()) thread_.join();
}

EventPtr Stream::submit(std::function<void()> work, Urgency urgency) {
  auto job = std::make_shared<Job>(std::move(work));
  {
    const std::lock_guard lock(mutex_);
    if (!thread_.joinable()) thread_ = std::thread([this] { run(); });
    queue_.insert(urgency == Urgency::kUrgent ? queue_.begin() : queue_.end(), job);
  }
  wake_.notify_one();
  return job;
}

void Stream::run() {
  os::become_helper_thread(name_);
  std::unique_lock lock(mutex_);
  while (true) {
    wake_.wait(lock, [&] { return stopping_ || !queue_.empty(); });
    if (queue_.empty()) return;
    const std::shared_ptr<Job> job = std::move(queue_.front());
    queue_.pop_front();
    lock.unlock();
    job->run();
    lock.lock();
  }
}

}  // namespace ebbtide
