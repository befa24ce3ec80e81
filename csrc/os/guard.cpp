#include "os/guard.h"

#include <pthread.h>
#include <semaphore.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <csignal>
#include <mutex>
#include <string_view>
#include <tuple>
#include <vector>

#include "os/clean_pages.h"

namespace ebbtide {

enum class GuardState { kOpen, kArmed, kHeld, kOpening, kAbsent, kDemanded, kLost, kWindow };
// kDropping is kShared while its pages are being dropped, which would lose a private one's stores.
enum class GuardedFile { kNone, kShared, kDropping, kTurnedPrivate };

// The handler may read an entry at any time, so entries are recycled but never freed.
struct Guard::Entry {
  std::atomic<std::byte*> begin{nullptr};  // null while unused
  std::atomic<std::byte*> end{nullptr};
  std::atomic<GuardState> state{GuardState::kOpen};
  std::atomic<bool> watched{false};
  std::atomic<bool> store_waits{false};
  std::atomic<GuardedFile> mapping{GuardedFile::kNone};
  const os::File* file = nullptr;  // these two change only while it is held
  Bytes offset = 0;
  std::atomic<int> retries{0};  // of accesses that got SIGBUS before the mapping last changed
  // These three change only while it is held or opening.
  std::vector<os::Span> window;  // its open chunks
  std::int64_t moves = 0;
  std::int64_t most_moves = 0;
  Entry* next = nullptr;
  Entry* next_unused = nullptr;
};

namespace {

using State = GuardState;

std::atomic<Guard::Entry*> all_entries{nullptr};

// Guards the rest.
std::mutex mutex;

// The child lacks any thread that was in the handler.
void reset_in_child() {
  for (Guard::Entry* entry = all_entries; entry != nullptr; entry = entry->next) {
    if (entry->state == State::kOpening) entry->state = State::kArmed;
  }
  mutex.unlock();
}
[[maybe_unused]] const int survives_forks =
    pthread_atfork([] { mutex.lock(); }, [] { mutex.unlock(); }, &reset_in_child);

Guard::Entry* unused_entries = nullptr;

// The handlers that ours has replaced, for one signal.
struct Displaced {
  bool any = false;
  struct sigaction first {};
  struct sigaction last {};
};
Displaced displaced_for_segv;
Displaced displaced_for_bus;

Displaced& displaced(int signal) {
  return signal == SIGSEGV ? displaced_for_segv : displaced_for_bus;
}

// The one way to wake a thread from a signal handler.
sem_t demands;
[[maybe_unused]] const int demands_made = sem_init(&demands, 0, 0);

void demand(Guard::Entry& entry, State from = State::kAbsent) {
  if (entry.state.compare_exchange_strong(from, State::kDemanded)) sem_post(&demands);
}

void announce_store(Guard::Entry& entry) {
  if (!entry.store_waits.exchange(true)) sem_post(&demands);
}

// The access cannot be refused, so a shortage in the kernel gets a few seconds to pass.
bool try_hard_to_open(os::Span span) {
  for (int attempt = 0; attempt < 50'000; ++attempt) {
    if (os::try_protect(span, os::Access::kReadWrite)) return true;
    os::sleep_briefly();
  }
  return false;
}

Guard::Entry* entry_at(const std::byte* address) {
  for (Guard::Entry* entry = all_entries; entry != nullptr; entry = entry->next) {
    const std::byte* begin = entry->begin;
    if (begin != nullptr && address >= begin && address < entry->end && begin == entry->begin) {
      return entry;
    }
  }
  return nullptr;
}

os::Span span_of(const Guard::Entry& entry) {
  std::byte* begin = entry.begin;
  return {begin, entry.end - begin};
}

// A chunk is what one fault may map at most. Each thread may be at the border of two.
constexpr Bytes kChunk = os::kHugePage;
std::size_t chunks_for(int threads) { return 2 * static_cast<std::size_t>(threads) + 2; }

// With the entry opening. If the kernel refuses, the window ends.
State move_window(Guard::Entry& entry, const std::byte* address) {
  const os::Span span = span_of(entry);
  const Bytes offset = round_down(address - span.data, kChunk);
  os::Span& slot = entry.window[entry.moves++ % std::ssize(entry.window)];
  if (slot.size > 0 && os::try_protect(slot, os::Access::kNone)) {
    os::drop_pages(slot, os::Sharing::kShared);
  }
  slot = span.part(offset, std::min(kChunk, span.size - offset));
  if (entry.moves <= entry.most_moves && os::try_protect(slot, os::Access::kReadWrite)) {
    return State::kWindow;
  }
  return try_hard_to_open(span) ? State::kOpen : State::kLost;
}

// These two return whether the access should be tried again.
bool await_access(Guard::Entry& entry, const std::byte* address) {
  bool was_held = false;
  for (State state = entry.state; state != State::kOpen; state = entry.state) {
    if (state == State::kLost) {
      constexpr std::string_view kMessage =
          "ebbtide: native code has read a tensor that was dropped and cannot be recomputed. "
          "Use recompute=False or --no-recompute.\n";
      std::ignore = write(STDERR_FILENO, kMessage.data(), kMessage.size());
      return false;
    }
    if (state == State::kWindow) {
      if (!entry.state.compare_exchange_strong(state, State::kOpening)) continue;
      entry.state = move_window(entry, address);
      return true;
    }
    if (state != State::kArmed) {
      was_held = true;
      demand(entry);
      os::sleep_briefly();
    } else if (entry.watched) {
      if (was_held) return true;  // it may be a load, which can go on now
      announce_store(entry);
      os::sleep_briefly();
    } else if (entry.state.compare_exchange_strong(state, State::kOpening)) {
      const bool opened = try_hard_to_open(span_of(entry));
      entry.state = opened ? State::kOpen : State::kArmed;
      return opened;
    }
  }
  return true;
}

bool turn_private(Guard::Entry& entry) {
  // A failed read comes back however the file is mapped, and is then passed on.
  constexpr int kMostRetries = 10'000;
  const bool windowed = entry.state == State::kWindow;
  State state = windowed ? State::kWindow : State::kOpen;
  if (!entry.state.compare_exchange_strong(state, State::kOpening)) {
    os::sleep_briefly();
    return state != State::kArmed || ++entry.retries < kMostRetries;
  }
  GuardedFile was = GuardedFile::kShared;
  if (entry.mapping.compare_exchange_strong(was, GuardedFile::kTurnedPrivate) &&
      !entry.file->try_map(span_of(entry), entry.offset, os::Sharing::kPrivate,
                           os::Access::kReadWrite)) {
    entry.mapping = GuardedFile::kShared;
  }
  if (windowed) try_hard_to_open(span_of(entry));
  entry.state = State::kOpen;
  if (was == GuardedFile::kDropping) os::sleep_briefly();
  return was == GuardedFile::kDropping || ++entry.retries < kMostRetries;
}

void on_fault(int signal, siginfo_t* info, void* context) {
  const int saved_errno = errno;
  const bool raised = info->si_code <= 0;
  Guard::Entry* entry = raised ? nullptr : entry_at(static_cast<std::byte*>(info->si_addr));
  const bool resolved =
      signal == SIGBUS
          ? entry != nullptr && turn_private(*entry)
          : (entry != nullptr ? await_access(*entry, static_cast<std::byte*>(info->si_addr))
                              : !raised && clean_pages::may_explain_fault());
  errno = saved_errno;
  if (resolved) return;

  // A later handler, such as Python's faulthandler, ends by restoring this one and raising the
  // signal again. Passing that back to it would never end.
  const struct sigaction& next = raised ? displaced(signal).first : displaced(signal).last;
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
  entry->mapping = GuardedFile::kNone;
  entry->watched = entry->store_waits = false;
  entry->retries = 0;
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
    os::sleep_briefly();
  }
}

}  // namespace

void Guard::install_handler() noexcept {
  const std::lock_guard lock(mutex);
  for (const int signal : {SIGSEGV, SIGBUS}) {
    struct sigaction current {};
    sigaction(signal, nullptr, &current);
    if (current.sa_sigaction == on_fault) continue;
    Displaced& before = displaced(signal);
    if (!std::exchange(before.any, true)) before.first = current;
    before.last = current;
    struct sigaction action {};
    action.sa_sigaction = on_fault;
    action.sa_flags = SA_SIGINFO | SA_ONSTACK | SA_NODEFER | SA_RESTART;
    sigaction(signal, &action, nullptr);
  }
}

void Guard::restore_handler() noexcept {
  if (all_entries != nullptr) install_handler();
}

void Guard::unblock_signals() noexcept {
  sigset_t signals;
  sigemptyset(&signals);
  sigaddset(&signals, SIGSEGV);
  sigaddset(&signals, SIGBUS);
  pthread_sigmask(SIG_UNBLOCK, &signals, nullptr);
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

void Guard::mark_open() noexcept { entry_->state = watched() ? State::kArmed : State::kOpen; }

void Guard::watch() noexcept { entry_->watched = true; }

void Guard::unwatch() noexcept {
  if (entry_ != nullptr) entry_->watched = entry_->store_waits = false;
}

bool Guard::watched() const noexcept { return entry_ != nullptr && entry_->watched; }

bool Guard::store_waits() const noexcept { return watched() && entry_->store_waits; }

bool Guard::open() noexcept {
  if (entry_ == nullptr || entry_->state == State::kOpen) return true;
  if (watched()) {
    const bool read_only =
        seize(*entry_) == State::kArmed || os::try_protect(span_, os::Access::kRead);
    arm();
    if (!read_only) announce_store(*entry_);  // since one might not be seen
    return true;
  }
  const bool opened =
      seize(*entry_) == State::kOpen || os::try_protect(span_, os::Access::kReadWrite);
  entry_->state = opened ? State::kOpen : State::kArmed;
  return opened;
}

void Guard::mark_absent() noexcept { entry_->state = State::kAbsent; }

void Guard::mark_lost() noexcept { entry_->state = State::kLost; }

void Guard::demand() noexcept {
  for (const State from : {State::kAbsent, State::kLost}) ebbtide::demand(*entry_, from);
}

Bytes Guard::window_size(int threads) { return static_cast<Bytes>(chunks_for(threads)) * kChunk; }

void Guard::open_window(int threads, std::int64_t most_moves) noexcept try {
  if (entry_ == nullptr || entry_->state != State::kOpen) return;
  hold(os::Access::kNone);
  if (turned_private()) return void(open());
  entry_->window.assign(chunks_for(threads), {});
  entry_->moves = 0;
  entry_->most_moves = most_moves;
  os::drop_pages(span_, os::Sharing::kShared);
  entry_->state = State::kWindow;
} catch (const std::exception&) {
  open();
}

void Guard::close_window() noexcept {
  if (entry_ == nullptr) return;
  const State state = entry_->state;
  if (state == State::kWindow || state == State::kOpening) open();
}

void Guard::set_shared_file(const os::File* file, Bytes offset) noexcept {
  entry_->file = file;
  entry_->offset = offset;
  entry_->mapping = file != nullptr ? GuardedFile::kShared : GuardedFile::kNone;
  entry_->retries = 0;
}

bool Guard::turned_private() const noexcept {
  return entry_ != nullptr && entry_->mapping == GuardedFile::kTurnedPrivate;
}

void Guard::drop_pages(os::Sharing sharing) const noexcept {
  GuardedFile shared = GuardedFile::kShared;
  if (sharing == os::Sharing::kPrivate ||
      !entry_->mapping.compare_exchange_strong(shared, GuardedFile::kDropping)) {
    return os::drop_pages(span_, os::Sharing::kPrivate);
  }
  os::drop_pages(span_, os::Sharing::kShared);
  entry_->mapping = GuardedFile::kShared;
}

bool Guard::demanded() const noexcept {
  return entry_ != nullptr && entry_->state == State::kDemanded;
}

void Guard::await_demand() noexcept { sem_wait(&demands); }

void Guard::wake() noexcept { sem_post(&demands); }

bool Guard::armed() const noexcept { return entry_ != nullptr && entry_->state == State::kArmed; }

}  // namespace ebbtide
