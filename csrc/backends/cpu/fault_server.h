#pragma once

#include <thread>

#include "backends/cpu/cpu_context.h"

namespace ebbtide {

// A thread that rebuilds dropped storages for those that cannot do it themselves: native code that
// waits at a page fault, a parallel loop's worker, and a forked child. In the last two a kernel
// would not get the threads that it first had. It also exposes a watched storage that such code
// stores to. The engine's lock covers it.
class FaultServer {
 public:
  FaultServer(CpuContext& context, bool in_forked_child)
      : context_(context), in_forked_child_(in_forked_child) {}

  // These two may release the lock.
  void start();
  void stop();

  bool must_serve(const Operation& asker) const;
  void request_and_wait(const Operation& asker, Versions targets);

 private:
  void run();
  void expose_stored_to() noexcept;
  void serve(const std::shared_ptr<Version>& version) noexcept;

  CpuContext& context_;
  const bool in_forked_child_;
  std::vector<std::shared_ptr<Version>>
      homeless_;  // chains' leaves, with no page to demand them by
  bool stopping_ = false;
  std::thread thread_;
};

}  // namespace ebbtide
