#pragma once

#include <deque>

#include "backends/device/host/host_store.h"

namespace ebbtide {

// Pins the host memory that a plan wants, a slab at a time, while the device has queued work to do.
//
// It runs on the launching thread. CUDA holds a global lock while it pins, so another thread would
// stop the launches too, and at a moment that nobody chose. Not thread-safe.
class Pinner {
 public:
  Pinner(Device& device, HostStore& store) : device_(device), store_(store) {}

  // `speed` is in bytes a second.
  void aim_at(Bytes size, double speed);
  // Call after each operator, with the link's clock.
  void advance(Seconds clock);

 private:
  struct Mark {
    DeviceEventPtr event;
    Seconds clock = 0;
  };

  // How much work the device has yet to do, at least.
  Seconds lead(Seconds clock);

  Device& device_;
  HostStore& store_;
  Bytes goal_ = 0;
  Seconds slab_seconds_ = 0;
  Seconds last_pin_ = 0;
  Seconds last_mark_ = 0;
  std::deque<Mark> marks_;
};

}  // namespace ebbtide
