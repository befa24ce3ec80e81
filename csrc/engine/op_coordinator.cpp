#include "engine/op_coordinator.h"

#include "base/errors.h"
#include "os/sleepers.h"

namespace ebbtide {

void OpCoordinator::add(const Operation& operation) {
  running_.push_back({&operation, std::this_thread::get_id(), operation.bound});
}

void OpCoordinator::remove(const Operation& operation) {
  std::erase_if(running_, [&](const Running& running) { return running.operation == &operation; });
  note_activity();
  lock_.notify_all();
}

bool OpCoordinator::runs_on_other_thread() const {
  return std::ranges::any_of(running_, [](const Running& running) {
    return !running.waits && running.thread != std::this_thread::get_id();
  });
}

// Marks this thread's innermost operation. A replay is not listed: its asker stands for it.
void OpCoordinator::set_waiting(bool waits) {
  const auto own = std::ranges::find(running_.rbegin(), running_.rend(), std::this_thread::get_id(),
                                     &Running::thread);
  if (own != running_.rend()) own->waits = waits;
}

void OpCoordinator::wait_for_others(const Operation& operation) {
  // A thread that starts to wait tells nobody, so the others look again now and then.
  constexpr Seconds kLongestSleep = 0.05;
  const LiftedPins lifted(storages_, operation);
  if (operation.begun) set_waiting(true);
  do {
    if (!lock_.wait_for(kLongestSleep) && !operation.context.worker_thread) {
      lock_.unlocked([&] { program_.yield(); });
    }
  } while (sees_other_settings(operation));
  if (operation.begun) set_waiting(false);
}

bool OpCoordinator::wait_for_room(const Operation& operation, Seconds deadline) {
  // A worker thread's parent is waiting for it, and so gives up nothing.
  if (!runs_on_other_thread() || operation.context.worker_thread || now() >= deadline) return false;
  if (operation.proves) return false;
  wait_for_others(operation);
  return true;
}

void OpCoordinator::wait_for_transfers(const Operation& operation) {
  for (std::size_t i = 0; i < operation.pinned.size();) {
    Storage* storage = storages_.find(operation.pinned[i].storage);
    if (storage == nullptr || !storage->transfer || storage->transfer->done()) {
      ++i;
      continue;
    }
    if (!storage->addressable) return;  // the device waits, and not this thread
    std::ignore = storages_.await(*storage, kInterruptPeriod);
    check_for_interrupt(operation);
  }
}

void OpCoordinator::check_for_interrupt(const Operation& operation) {
  if (operation.overwrites_leaf) return;
  // Closing a session swallows its rebuilds' errors.
  if (!may_wait_for_program(operation) || (operation.replay && !operation.bound)) return;
  if (now_() - last_interrupt_check_ < kInterruptPeriod || !os::on_main_thread()) return;
  last_interrupt_check_ = now_();
  if (lock_.unlocked([&] { return program_.take_interrupt(); })) throw Interrupted();
}

bool OpCoordinator::may_wait_for_program(const Operation& operation) const {
  if (operation.context.worker_thread) return false;
  return !(operation.replay || operation.info.locks_generator) || program_.single_threaded();
}

}  // namespace ebbtide
