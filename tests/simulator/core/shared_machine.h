#pragma once

#include <mutex>

#include "simulator/core/machine.h"

namespace ebbtide::sim {

// A machine behind a lock. `shared->launch(...)` holds it for that call.
class SharedMachine {
 public:
  // While one lives, this thread's processor time is the simulator's own, and moves no clock.
  class OwnWork {
   public:
    explicit OwnWork(SharedMachine& shared);
    OwnWork(const OwnWork&) = delete;
    OwnWork& operator=(const OwnWork&) = delete;
    ~OwnWork();

   private:
    bool timed_ = false;
  };

  class Locked {
   public:
    explicit Locked(SharedMachine& shared)
        : own_(shared), lock_(shared.mutex_), machine_(shared.machine_) {}
    Machine* operator->() const { return &machine_; }
    Machine& operator*() const { return machine_; }

   private:
    OwnWork own_;
    std::lock_guard<std::mutex> lock_;
    Machine& machine_;
  };

  explicit SharedMachine(const Config& config = {}) : machine_(config) {}

  Locked lock() { return Locked(*this); }
  Locked operator->() { return lock(); }

 private:
  friend SharedMachine& machine();

  std::mutex mutex_;
  Machine machine_;
};

// The one that torch runs on. Never destroyed: tensors may die after static destructors have run.
SharedMachine& machine();

}  // namespace ebbtide::sim
