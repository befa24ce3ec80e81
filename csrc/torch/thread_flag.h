#pragma once

#include <utility>

namespace ebbtide {

// Is `active` on this thread while one lives. Each tag makes a flag of its own.
template <typename Tag>
class ThreadFlag {
 public:
  ThreadFlag() : outer_(std::exchange(active_, true)) {}
  ThreadFlag(const ThreadFlag&) = delete;
  ThreadFlag& operator=(const ThreadFlag&) = delete;
  ~ThreadFlag() { active_ = outer_; }

  static bool active() { return active_; }

 private:
  static inline thread_local constinit bool active_ = false;
  const bool outer_;
};

}  // namespace ebbtide
