#pragma once

#include <mutex>

#include "base/units.h"

namespace ebbtide {

// Paces I/O so that no second holds more than `rate` bytes. Idle time earns no credit. Thread-safe.
class Throttle {
 public:
  explicit Throttle(double rate);  // infinite for no cap

  // The rate that it lets through in the long run.
  static double sustained(double rate);
  // The most that one `admit` may ask for.
  Bytes chunk() const { return chunk_; }
  // Waits for the turn of `size` bytes.
  void admit(Bytes size);
  // All that the calling thread has waited, which says nothing about the disk's own speed.
  static Seconds waited_on_this_thread();

 private:
  const Bytes chunk_;
  const double rate_;
  std::mutex mutex_;
  Seconds next_ = 0;
};

}  // namespace ebbtide
