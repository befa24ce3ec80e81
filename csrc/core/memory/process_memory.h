#pragma once

#include "memory/os.h"

namespace ebbtide {

struct MemoryUse {
  Bytes resident = 0;     // VmRSS
  Bytes file_backed = 0;  // the part of it that maps files
  Bytes data = 0;         // what RLIMIT_DATA counts, and the main stack
};

// The kernel's view of the process that made this object. Thread-safe.
class ProcessMemory {
 public:
  ProcessMemory();

  MemoryUse read() const;  // a few microseconds
  Bytes high_water_mark() const;

 private:
  os::File statm_;
};

}  // namespace ebbtide
