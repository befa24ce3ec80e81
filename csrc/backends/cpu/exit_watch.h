#pragma once

#include <atomic>

#include "backends/cpu/cpu_context.h"

namespace ebbtide {

// Holds the last budget while the process exits, when the libraries' destructors page in about
// 100 MiB of code, each page for one use. Only `start` needs no lock on the engine.
class ExitWatch {
 public:
  explicit ExitWatch(CpuContext& context) : context_(context) {}

  // The current session's budget is the one to hold.
  void note_budget();
  // Evicts what that code would displace. The storages may never be freed, and the thread of
  // `start` may get no core in time.
  void make_room();
  // If that code might not fit, this releases the code and the heap's free memory now, and starts
  // a thread that releases code again as needed, until the process is gone.
  void start() noexcept;

 private:
  CpuContext& context_;
  std::atomic<Bytes> budget_ = kUnlimited;
};

}  // namespace ebbtide
