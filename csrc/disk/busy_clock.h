#pragma once

#include <mutex>

#include "base/units.h"

namespace ebbtide {

// The time that threads have spent in some activity, summed, up to this moment. Thread-safe.
class BusyClock {
 public:
  class Running {
   public:
    explicit Running(BusyClock& clock) : clock_(clock) { clock_.advance(1); }
    Running(const Running&) = delete;
    Running& operator=(const Running&) = delete;
    ~Running() { clock_.advance(-1); }

   private:
    BusyClock& clock_;
  };

  Seconds read() { return advance(0); }

 private:
  Seconds advance(int change) {
    const std::lock_guard lock(mutex_);
    const Seconds time = now();
    total_ += running_ * (time - last_);
    last_ = time;
    running_ += change;
    return total_;
  }

  std::mutex mutex_;
  int running_ = 0;
  Seconds last_ = 0;
  Seconds total_ = 0;
};

}  // namespace ebbtide
