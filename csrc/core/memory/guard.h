#pragma once

#include "memory/os.h"

namespace ebbtide {

// Page protection that makes moving a block safe against code that uses its address directly, on
// any thread. A SIGSEGV handler, installed when a guard first closes, delays or notes the access
// and then lets it run. Other faults go to the handler that was there before.
//
//   open   no protection
//   armed  read-only. The first store opens it, so an armed span is known to be unchanged
//   held   read-only or inaccessible. A thread that faults waits until the holder lets go
//   absent held, with no bytes behind it. A thread that faults also demands that they be rebuilt
//
// The kernel does not fault: a system call that stores to an armed or held span gets EFAULT.
// One thread at a time may call the methods.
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
  // From held, after the holder has mapped the span writable.
  void mark_open() noexcept;
  // From any state. If the kernel refuses, it stays armed and the result is false.
  bool open() noexcept;
  bool armed() const noexcept;

  // From held; the span must be inaccessible. `mark_open` ends it.
  void mark_absent() noexcept;
  // Does what a fault does, but does not wait.
  void demand() noexcept;
  bool demanded() const noexcept;
  // Returns after a demand for any span, or after `wake`. For the one thread that serves them.
  static void await_demand() noexcept;
  static void wake() noexcept;

  // Puts the handler in front again, if another has been installed since.
  static void install_handler() noexcept;

  struct Entry;

 private:
  os::Span span_;
  Entry* entry_ = nullptr;  // from the first `hold` on
};

}  // namespace ebbtide
