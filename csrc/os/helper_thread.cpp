#include "os/helper_thread.h"

#include <pthread.h>
#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <csignal>
#include <cstdint>
#include <exception>

#include "os/heap_reserve.h"

namespace ebbtide {
namespace {

// Torch's is the largest, at 32 KiB.
constexpr Bytes kThreadLocalsSize = 64 * kKiB;

std::atomic<void (*)()> thread_locals_hook{nullptr};

void block_signals() {
  sigset_t signals;
  sigfillset(&signals);
  sigdelset(&signals, SIGSEGV);
  sigdelset(&signals, SIGBUS);
  pthread_sigmask(SIG_BLOCK, &signals, nullptr);
}

void ask_for_short_slices() {
  // The kernel's struct sched_attr. Linux before 6.12 ignores the slice.
  struct {
    std::uint32_t size, policy;
    std::uint64_t flags;
    std::int32_t nice;
    std::uint32_t priority;
    std::uint64_t slice_ns, deadline, period;
  } attributes{};
  if (syscall(SYS_sched_getattr, 0, &attributes, sizeof attributes, 0) == 0 &&
      attributes.policy == SCHED_OTHER) {
    attributes.slice_ns = 100'000;
    syscall(SYS_sched_setattr, 0, &attributes, 0);
  }
}

// A library's thread-local data is one block, so touching any of it allocates all.
void allocate_thread_locals() {
  if (!heap_reserve::make_room(kThreadLocalsSize)) return;
  // The store is to our own block. The call reads the C++ engine's, which `throw` needs.
  [[maybe_unused]] thread_local volatile int touched = 0;
  touched = std::uncaught_exceptions();
  if (const auto touch = thread_locals_hook.load()) touch();
}

}  // namespace

void become_helper_thread(const char* name) noexcept {
  pthread_setname_np(pthread_self(), name);
  block_signals();
  ask_for_short_slices();
  allocate_thread_locals();
}

void set_thread_locals_hook(void (*touch)()) noexcept { thread_locals_hook = touch; }

}  // namespace ebbtide
