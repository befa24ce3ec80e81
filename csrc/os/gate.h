// A gate in front of the process's calls of mmap, munmap, mremap and mprotect.
//
// The one fast way to give back a file's mapped pages, MADV_DONTNEED, destroys anonymous memory.
// Linux has no call that checks a mapping and discards its pages in one step, and in between
// another thread may unmap the file and get the same addresses for its heap. While the gate is
// closed that thread waits instead.
//
// The gate takes the place of those functions in each library's table of imports, as memory
// profilers do. It is installed only in a process that has to give back a file's pages. A call
// through dlsym or a raw system call passes it by, so a mapping that was made so must not be
// trusted.
//
// One thread at a time may call these functions.
#pragma once

#include <cstdint>

#include "os/os.h"

namespace ebbtide::os::gate {

// Brings the libraries that were loaded since the last call behind the gate. Returns whether it
// holds now: not before every thread has left the calls that it began earlier, which takes about a
// millisecond, and not while another tool has replaced the same imports.
[[nodiscard]] bool try_install();
// How many times that has changed a library. Before the last time, calls went unlogged.
std::uint64_t installations();

struct Change {
  Span span;
  bool maps_file = false;  // it is a new mapping of a file, at addresses that were free
};

// Whether the log should be read soon, before it overflows.
bool log_is_filling();

// Holds the gate closed. A waiting thread may hold any lock, also malloc's, so its owner must take
// none and allocate nothing.
class Closed {
 public:
  Closed() noexcept;
  Closed(const Closed&) = delete;
  Closed& operator=(const Closed&) = delete;
  ~Closed();

  // False if a call that was under way did not end in time. Nothing else may be called then.
  explicit operator bool() const { return drained_; }
  // The calls that have ended since the log was last read, the oldest first. If some were lost,
  // one stands for them that covers all addresses.
  std::optional<Change> next_change() noexcept;
  // For the owner, whom the gate would stop like any other thread.
  [[nodiscard]] bool try_protect(Span span, Access access) noexcept;

 private:
  bool drained_ = false;
};

}  // namespace ebbtide::os::gate
