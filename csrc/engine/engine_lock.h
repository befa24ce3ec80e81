#pragma once

#include <algorithm>
#include <condition_variable>
#include <mutex>

#include "base/units.h"

namespace ebbtide {

// The lock over one engine and its back end.
//
// Lock order: the GIL, one engine's lock, then any lock of its back end. No thread holds the locks
// of two engines. Transfer threads never take it and the watchdog only tries it, so it may be held
// while waiting for them.
//
// Only `unlocked` and the waits release it. Any storage may die meanwhile, and the session may
// change, so their callers keep ids and look both up again.
class EngineLock {
 public:
  void lock() { mutex_.lock(); }
  bool try_lock() { return mutex_.try_lock(); }
  void unlock() { mutex_.unlock(); }

  // The rest need it held.
  template <typename Work>
  auto unlocked(Work work) {
    struct Released {
      std::mutex& mutex;
      ~Released() { mutex.lock(); }
    };
    mutex_.unlock();
    const Released released{mutex_};
    return work();
  }

  // An operator has ended, a storage was rebuilt, or the session has changed.
  void notify_all() { changed_.notify_all(); }
  // Returns false if no such notice came in that time.
  bool wait_for(Seconds patience) {
    std::unique_lock held(mutex_, std::adopt_lock);
    const auto status = changed_.wait_for(held, std::chrono::duration<Seconds>(patience));
    held.release();
    return status == std::cv_status::no_timeout;
  }
  template <typename Predicate>
  void wait_until(Predicate done, Seconds patience) {
    const Seconds deadline = now() + patience;
    while (!done() && now() < deadline) wait_for(std::min(deadline - now(), 1.0));
  }

 private:
  std::mutex mutex_;
  std::condition_variable changed_;
};

}  // namespace ebbtide
