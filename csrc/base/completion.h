#pragma once

#include <memory>

#include "base/units.h"

namespace ebbtide {

// The end of work that was queued on a stream.
class Completion {
 public:
  virtual ~Completion() = default;

  virtual bool done() const = 0;
  // Returns once the work's memory may be reused, and throws the work's error if it had one.
  virtual void wait() = 0;
  // False if it is still not done after that long. One that cannot wait in parts says true at once.
  virtual bool wait_for(Seconds /*patience*/) { return true; }
  // Asks work that has started to end early. If it does, `wait` throws Abandoned.
  virtual void abandon() {}
  // Withdraws work that has not started. Returns whether it did.
  virtual bool cancel() = 0;
  // When its work ran, on its link's clock, once it is done.
  virtual Interval ran() const { return {}; }
  // Whether it calls into the program, and so may not be touched under the engine's locks.
  virtual bool foreign() const { return false; }
};

using CompletionPtr = std::shared_ptr<Completion>;

}  // namespace ebbtide
