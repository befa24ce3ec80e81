#include "simulator/core/shared_machine.h"

#include <pthread.h>

#include <ctime>

namespace ebbtide::sim {
namespace {

double thread_seconds() {
  timespec time{};
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
  return static_cast<double>(time.tv_sec) + 1e-9 * static_cast<double>(time.tv_nsec);
}

thread_local int own_work_depth = 0;
// The thread's processor time when it last left the simulator, if that was timed.
thread_local std::optional<double> left_at;

}  // namespace

SharedMachine::OwnWork::OwnWork(SharedMachine& shared) {
  if (own_work_depth++ > 0) return;
  const std::lock_guard lock(shared.mutex_);
  timed_ = shared.machine_.config().counts_host_time;
  if (timed_ && left_at) shared.machine_.timeline().advance(thread_seconds() - *left_at);
  left_at.reset();
}

SharedMachine::OwnWork::~OwnWork() {
  --own_work_depth;
  if (timed_) left_at = thread_seconds();
}

SharedMachine& machine() {
  static SharedMachine* const instance = [] {
    // A forked child may free tensors, so it must not inherit a held lock.
    const auto unlock = [] { machine().mutex_.unlock(); };
    pthread_atfork([] { machine().mutex_.lock(); }, unlock, unlock);
    return new SharedMachine;
  }();
  return *instance;
}

}  // namespace ebbtide::sim
