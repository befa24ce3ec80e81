#include "replay/settings_gate.h"

#include <atomic>
#include <mutex>

#include "os/os.h"

namespace ebbtide {
namespace {

constexpr Seconds kPatienceForPasses = 1;

constinit std::mutex closing_gate;
std::atomic<bool> gate_closed{false};
std::atomic<int> passes{0};  // one for each thread that holds any
thread_local constinit int pass_depth = 0;

}  // namespace

SettingsGate::Pass::Pass() {
  if (pass_depth++ > 0) return;
  for (++passes; gate_closed; ++passes) {
    --passes;
    const std::lock_guard opened(closing_gate);
  }
}

SettingsGate::Pass::~Pass() {
  if (--pass_depth == 0) --passes;
}

// It gives up its own pass first, or two threads that both close the gate would wait for each
// other.
SettingsGate::Closed::Closed() {
  --passes;
  closing_gate.lock();
  gate_closed = true;
  const Seconds deadline = now() + kPatienceForPasses;
  while (passes > 0 && now() < deadline) os::sleep_briefly();
}

SettingsGate::Closed::~Closed() {
  ++passes;
  gate_closed = false;
  closing_gate.unlock();
}

}  // namespace ebbtide
