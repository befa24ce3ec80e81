#pragma once

#include "backends/cpu/cpu_context.h"

namespace ebbtide {

// After a fork, and on a full disk, a swapped storage's mapping is private, so stores to it stay in
// RAM. This makes such mappings shared again. It needs a pause of the program, and so has a thread
// of its own. The engine's lock covers it.
class PrivateViews {
 public:
  explicit PrivateViews(CpuContext& context) : context_(context) {}

  // Starts the work if a child has gone, or the process has grown as if by such stores.
  void check();
  // Waits for its thread, and releases the lock meanwhile.
  void join();
  // Before the program finalizes, which would end a thread that waits for a pause.
  void stop_for_good() {
    stopped_ = true;
    join();
  }

 private:
  void share();

  CpuContext& context_;
  Bytes lowest_overhead_ = 0;  // since the last check that looked at the views
  bool stopped_ = false;
  std::unique_ptr<WorkQueue> worker_;
  CompletionPtr sharing_;
};

}  // namespace ebbtide
