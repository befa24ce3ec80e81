#pragma once

#include "os/os.h"

namespace ebbtide {

struct MemoryUse {
  Bytes resident = 0;     // VmRSS
  Bytes file_backed = 0;  // the part of it that maps files
  Bytes addresses = 0;    // what RLIMIT_AS counts
  Bytes data = 0;         // what RLIMIT_DATA counts, and the main stack
};

// The kernel's view of the process that made this object. Thread-safe.
class ProcessMemory {
 public:
  ProcessMemory();

  MemoryUse read() const;         // a few microseconds
  Bytes high_water_mark() const;  // 0 if the kernel keeps none

  // gVisor counts all of a file's mapping as resident once a byte of it is touched, and does not
  // tell that part from the rest. `file_backed` is then all of `resident`.
  bool counts_whole_mappings() const { return counts_whole_mappings_; }
  // The resident bytes that map no file. It takes tens of milliseconds.
  static Bytes anonymous();

 private:
  os::File statm_;
  bool counts_whole_mappings_ = false;
};

}  // namespace ebbtide
