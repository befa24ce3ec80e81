#pragma once

#include "engine/engine_lock.h"
#include "engine/pins.h"
#include "engine/program.h"

namespace ebbtide {

// Counts the operations that are running, and lets one wait for other threads or for a transfer.
// Not thread-safe: the engine's lock covers it, and every wait may release that.
class OpCoordinator {
 public:
  // How often a thread that waits for the disk looks for Ctrl-C.
  static constexpr Seconds kInterruptPeriod = 0.2;

  OpCoordinator(EngineLock& lock, StorageTable& storages, Program& program, Clock clock)
      : lock_(lock), storages_(storages), program_(program), now_(clock) {}

  void add(const Operation& operation);
  void remove(const Operation& operation);
  // These leave out the operations that wait for others.
  bool any_running() const { return running_ > 0; }
  bool is_alone(const Operation& operation) const { return running_ <= (operation.begun ? 1 : 0); }
  bool any_bound() const { return bound_ > 0; }

  void note_activity() { last_active_ = now_(); }
  Seconds idle_seconds() const { return any_running() ? 0 : now_() - last_active_; }

  // Until another operation ends, or for a moment. It lifts this one's pins meanwhile, or two
  // operators that each fit could block each other.
  void wait_for_others(const Operation& operation);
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
  bool sees_other_settings(const Operation& operation) const {
    return settings_changed_ && !operation.replay && !operation.context.worker_thread;
  }

  EngineLock& lock_;
  StorageTable& storages_;
  Program& program_;
  const Clock now_;
  int running_ = 0;
  int bound_ = 0;
  bool settings_changed_ = false;
  Seconds last_active_ = 0;
  Seconds last_interrupt_check_ = 0;
};

}  // namespace ebbtide
