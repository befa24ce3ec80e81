#pragma once

#include <atomic>
#include <mutex>

#include "disk/spill_file.h"
#include "os/frames.h"

namespace ebbtide {

// Reads and writes the spill file from pinned memory. The kernel refuses direct I/O on memory that
// a driver has mapped as its own. From the first refusal on, the bytes pass through a buffer of
// ordinary memory, as large as the largest transfer. Thread-safe.
class PinnedIo {
 public:
  void write(const Extent& extent, os::Span from);
  void read(const Extent& extent, os::Span to);

 private:
  template <typename Transfer>
  bool try_in_place(Transfer transfer);
  os::Span bounce_buffer(Bytes size);

  std::atomic<bool> refused_ = false;
  std::mutex mutex_;  // held while the buffer is in use
  Frames buffer_;
};

}  // namespace ebbtide
