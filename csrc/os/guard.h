#pragma once

#include "os/os.h"

namespace ebbtide {

// Page protection that makes moving a block safe against code that uses its address directly, on
// any thread. A SIGSEGV handler, installed when a guard first closes, delays or notes the access
// and then lets it run. Other faults go to the handler that was there before.
//
//   open   no protection
//   armed  read-only. The first store opens it, so an armed span is known to be unchanged
//          If it is *watched*, it is armed in place of open, and a store waits for `unwatch`
//   held   read-only or inaccessible. A thread that faults waits until the holder lets go
//   window inaccessible but for the few chunks that were touched last, which alone have pages
//   absent held, with no bytes behind it. A thread that faults also demands that they be rebuilt
//
// The kernel does not fault: a system call that stores to an armed or held span gets EFAULT.
//
// It also handles SIGBUS for a span that is a shared mapping of a file. A file system that copies
// on write needs new space for each store, and answers with that signal if it has none. The handler
// then maps the file privately, so that the store goes to RAM.
//
// One thread at a time may call the methods, except `drop_pages`.
class Guard {
 public:
  explicit Guard(os::Span span) : span_(span) {}
  Guard(const Guard&) = delete;
  Guard& operator=(const Guard&) = delete;
  ~Guard();

  // Makes the span held, with only that access. Returns whether it was still armed.
  bool hold(os::Access access = os::Access::kRead);
  // From held; the span must be read-only.
  void arm() noexcept;
  // From held, after the holder has mapped the span with `open_access`.
  void mark_open() noexcept;
  os::Access open_access() const noexcept {
    return watched() ? os::Access::kRead : os::Access::kReadWrite;
  }
  // From any state. If the kernel refuses, it stays armed and the result is false.
  bool open() noexcept;
  bool armed() const noexcept;

  // From held or absent. The thread that serves demands is woken for a store too.
  void watch() noexcept;
  // It stays armed until it is opened.
  void unwatch() noexcept;
  bool watched() const noexcept;
  bool store_waits() const noexcept;

  // From held; the span must be inaccessible. `mark_open` ends it.
  void mark_absent() noexcept;
  // From absent, when the bytes cannot be rebuilt. Until the next `demand`, a fault is a real one.
  void mark_lost() noexcept;
  // Does what a fault does, but does not wait.
  void demand() noexcept;
  bool demanded() const noexcept;
  // Returns after a demand for any span, or after `wake`. For the one thread that serves them.
  static void await_demand() noexcept;
  static void wake() noexcept;

  // From open, for a shared mapping of a file. However fast that many threads pass over it, no more
  // than `window_size` of it is mapped. If the kernel refuses, it stays open. It also opens once
  // the window has moved `most_moves` times.
  void open_window(int threads, std::int64_t most_moves) noexcept;
  void close_window() noexcept;
  static Bytes window_size(int threads);

  // While held: the span is now a shared mapping of this part of the file, or with null it is not.
  void set_shared_file(const os::File* file, Bytes offset = 0) noexcept;
  // Whether the handler has replaced that mapping with a private one.
  bool turned_private() const noexcept;
  // Like os::drop_pages, but safe while the handler does that.
  void drop_pages(os::Sharing sharing) const noexcept;

  // Puts the handlers in front again, if others have been installed since.
  static void install_handler() noexcept;
  // The same, but only if they were ever installed.
  static void restore_handler() noexcept;
  // The kernel ends a process whose thread faults with these signals blocked.
  static void unblock_signals() noexcept;

  struct Entry;

 private:
  os::Span span_;
  Entry* entry_ = nullptr;  // from the first `hold` on
};

}  // namespace ebbtide
