#include "memory/guard.h"

#include <semaphore.h>

#include <atomic>
#include <cerrno>
#include <csignal>
#include <ctime>
#include <mutex>

namespace ebbtide {

enum class GuardState { kOpen, kArmed, kHeld, kOpening, kAbsent, kDemanded };

// The handler may read an entry at any time, so entries are recycled but never freed.
struct Guard::Entry {
  std::atomic<std::byte*> begin{nullptr};  // null while unused
  std::atomic<std::byte*> end{nullptr};
  std::atomic<GuardState> state{GuardState::kOpen};
  Entry* next = nullptr;
  Entry* next_unused = nullptr;
};

namespace {

using State = GuardState;

std::atomic<Guard::Entry*> all_entries{nullptr};

// Guards the rest. Only threads that a fork first drains take it.
std::mutex mutex;
Guard::Entry* unused_entries = nullptr;
bool installed = false;
struct sigaction first_displaced {};
struct sigaction last_displaced {};

// The one way to wake a thread from a signal handler.
sem_t demands;
[[maybe_unused]] const int demands_made = sem_init(&demands, 0, 0);

void demand(Guard::Entry& entry) {
  State absent = State::kAbsent;
  if (entry.state.compare_exchange_strong(absent, State::kDemanded)) sem_post(&demands);
}

void pause_briefly() {
  const timespec delay{.tv_sec = 0, .tv_nsec = 20'000};
  nanosleep(&delay, nullptr);
}

// The access cannot be refused, so a shortage in the kernel gets a few seconds to pass.
bool try_hard_to_open(os::Span span) {
  for (int attempt = 0; attempt < 50'000; ++attempt) {
    if (os::try_protect(span, os::Access::kReadWrite)) return true;
    pause_briefly();
  }
  return false;
}

// Returns whether the access should be tried again.
bool resolve(const std::byte* address) {
  for (Guard::Entry* entry = all_entries; entry != nullptr; entry = entry->next) {
    std::byte* begin = entry->begin;
    std::byte* end = entry->end;
    if (begin == nullptr || address < begin || address >= end || begin != entry->begin) continue;
    for (State state = entry->state; state != State::kOpen; state = entry->state) {
      if (state != State::kArmed) {
        demand(*entry);
        pause_briefly();
      } else if (entry->state.compare_exchange_strong(state, State::kOpening)) {
        const bool opened = try_hard_to_open({begin, end - begin});
        entry->state = opened ? State::kOpen : State::kArmed;
        return opened;
      }
    }
    return true;
  }
  return false;
}

void on_fault(int signal, siginfo_t* info, void* context) {
  const int saved_errno = errno;
  const bool raised = info->si_code <= 0;
  const bool resolved = !raised && resolve(static_cast<std::byte*>(info->si_addr));
  errno = saved_errno;
  if (resolved) return;

  // A later handler, such as Python's faulthandler, ends by restoring this one and raising the
  // signal again. Passing that back to it would never end.
  const struct sigaction& next = raised ? first_displaced : last_displaced;
  if (next.sa_handler == SIG_DFL || next.sa_handler == SIG_IGN) {
    sigaction(signal, &next, nullptr);
    if (raised) (void)raise(signal);
  } else if ((next.sa_flags & SA_SIGINFO) != 0) {
    next.sa_sigaction(signal, info, context);
  } else {
    next.sa_handler(signal);
  }
}

Guard::Entry* claim_entry(os::Span span) {
  const std::lock_guard lock(mutex);
  Guard::Entry* entry = unused_entries;
  if (entry != nullptr) {
    unused_entries = entry->next_unused;
  } else {
    entry = new Guard::Entry;
    entry->next = all_entries;
    all_entries = entry;
  }
  entry->state = State::kOpen;
  entry->end = span.end();
  entry->begin = span.data;
  return entry;
}

// Takes the entry from the handler, and returns the state that it was in.
State seize(Guard::Entry& entry) {
  while (true) {
    State state = entry.state;
    if (state != State::kOpening && entry.state.compare_exchange_strong(state, State::kHeld)) {
      return state;
    }
    pause_briefly();
  }
}

}  // namespace

void Guard::install_handler() noexcept {
  const std::lock_guard lock(mutex);
  struct sigaction current {};
  sigaction(SIGSEGV, nullptr, &current);
  if (current.sa_sigaction == on_fault) return;
  if (!std::exchange(installed, true)) first_displaced = current;
  last_displaced = current;
  struct sigaction action {};
  action.sa_sigaction = on_fault;
  action.sa_flags = SA_SIGINFO | SA_ONSTACK | SA_NODEFER | SA_RESTART;
  sigaction(SIGSEGV, &action, nullptr);
}

Guard::~Guard() {
  if (entry_ == nullptr) return;
  const std::lock_guard lock(mutex);
  entry_->begin = nullptr;
  entry_->next_unused = std::exchange(unused_entries, entry_);
}

bool Guard::hold(os::Access access) {
  install_handler();
  if (entry_ == nullptr) entry_ = claim_entry(span_);
  const bool was_armed = seize(*entry_) == State::kArmed;
  if (was_armed && access == os::Access::kRead) return true;
  try {
    os::protect(span_, access);
  } catch (...) {
    open();  // mprotect may have changed a part of the span
    throw;
  }
  return was_armed;
}

void Guard::arm() noexcept { entry_->state = State::kArmed; }

void Guard::mark_open() noexcept { entry_->state = State::kOpen; }

bool Guard::open() noexcept {
  if (entry_ == nullptr || entry_->state == State::kOpen) return true;
  const bool opened =
      seize(*entry_) == State::kOpen || os::try_protect(span_, os::Access::kReadWrite);
  entry_->state = opened ? State::kOpen : State::kArmed;
  return opened;
}

void Guard::mark_absent() noexcept { entry_->state = State::kAbsent; }

void Guard::demand() noexcept { ebbtide::demand(*entry_); }

bool Guard::demanded() const noexcept {
  return entry_ != nullptr && entry_->state == State::kDemanded;
}

void Guard::await_demand() noexcept { sem_wait(&demands); }

void Guard::wake() noexcept { sem_post(&demands); }

bool Guard::armed() const noexcept { return entry_ != nullptr && entry_->state == State::kArmed; }

}  // namespace ebbtide
