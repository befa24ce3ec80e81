#pragma once

#include <algorithm>
#include <memory>
#include <vector>

#include "os/os.h"

namespace ebbtide {

// While it lives, the program's other threads start nothing new.
class Pause {
 public:
  virtual ~Pause() = default;

  // Whether a system call that one of them is in may store to these bytes.
  bool may_fill(os::Span bytes) const {
    return !all_asleep_ ||
           std::ranges::any_of(buffers_, [&](os::Span buffer) { return buffer.overlaps(bytes); });
  }

 protected:
  bool all_asleep_ = true;
  std::vector<os::Span> buffers_;
};

// The threads that run the user's code, as the engine controls them. For Python, that is through
// the GIL. So no method may be called under the engine's lock, or from a parallel loop, whose
// parent may hold it.
class Program {
 public:
  virtual ~Program() = default;

  // Whether the calling thread is its only one. This may be called anywhere.
  virtual bool single_threaded() const { return true; }
  // Gives threads that are running up to `patience` to fall asleep.
  virtual std::unique_ptr<Pause> pause(Seconds /*patience*/) { return std::make_unique<Pause>(); }
  // If the calling thread keeps the others from running, other than by a pause, it lets them for a
  // moment.
  virtual void yield() {}
  // Whether Ctrl-C is pending for the calling thread. The caller must then throw Interrupted.
  virtual bool take_interrupt() { return false; }
};

}  // namespace ebbtide
