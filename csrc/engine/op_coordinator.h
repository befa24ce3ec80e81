#pragma once

#include <thread>
#include <vector>

#include "engine/engine_lock.h"
#include "engine/pins.h"
#include "engine/program.h"

namespace ebbtide {

// Knows the operations that are running, and lets one wait for other threads or for a transfer.
// Not thread-safe: the engine's lock covers it, and every wait may release that.
class OpCoordinator {
 public:
  // How often a thread that waits for the disk looks for Ctrl-C.
  static constexpr Seconds kInterruptPeriod = 0.2;
  // Another thread's operator may itself be waiting for a lock that the caller holds, such as the
  // GIL, so the wait for its room has an end.
  static constexpr Seconds kPatienceForRoom = 30;

  OpCoordinator(EngineLock& lock, StorageTable& storages, Program& program, Clock clock)
      : lock_(lock), storages_(storages), program_(program), now_(clock) {}

  void add(const Operation& operation);
  void remove(const Operation& operation);
  bool any_bound() const { return std::ranges::any_of(running_, &Running::bound); }
  // These two leave out the operations that wait for others.
  bool any_running() const { return !std::ranges::all_of(running_, &Running::waits); }
  bool runs_on_other_thread() const;

  void note_activity() { last_active_ = now_(); }
  Seconds idle_seconds() const { return any_running() ? 0 : now_() - last_active_; }

  // Until another operation ends, or for a moment. It lifts this one's pins meanwhile, or two
  // operators that each fit could block each other.
  void wait_for_others(const Operation& operation);
  // The same, for an operation that lacks room. Returns false at once if no wait can bring any.
  bool wait_for_room(const Operation& operation, Seconds deadline);
  // Until its own storages' transfers are done, where it is the thread that must wait for them.
  void wait_for_transfers(const Operation& operation);
  // Throws Interrupted if the user has pressed Ctrl-C.
  void check_for_interrupt(const Operation& operation);

  // Not while it holds something for which another thread may be waiting, with the GIL.
  bool may_wait_for_program(const Operation& operation) const;
  std::unique_ptr<Pause> pause_program(Seconds patience) {
    return lock_.unlocked([&] { return program_.pause(patience); });
  }

  // While a rebuild has changed settings that all threads share, other operations do not start.
  void set_settings_changed(bool changed) { settings_changed_ = changed; }
  void await_own_settings(const Operation& operation) {
    if (sees_other_settings(operation)) wait_for_others(operation);
  }

 private:
  struct Running {
    const Operation* operation = nullptr;
    std::thread::id thread;
    bool bound = false;
    bool waits = false;
  };

  void set_waiting(bool waits);
  bool sees_other_settings(const Operation& operation) const {
    return settings_changed_ && !operation.replay && !operation.context.worker_thread;
  }

  EngineLock& lock_;
  StorageTable& storages_;
  Program& program_;
  const Clock now_;
  std::vector<Running> running_;  // in the order of their start
  bool settings_changed_ = false;
  Seconds last_active_ = 0;
  Seconds last_interrupt_check_ = 0;
};

}  // namespace ebbtide
