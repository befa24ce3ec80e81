#include "disk/throttle.h"

#include <algorithm>
#include <cmath>
#include <thread>

#include "os/os.h"

namespace ebbtide {
namespace {

thread_local Seconds waited = 0;

Bytes chunk_for(double rate) {
  if (std::isinf(rate)) return kUnlimited;
  return std::max(round_down(static_cast<Bytes>(rate / 100), os::page_size()), os::page_size());
}

}  // namespace

Throttle::Throttle(double rate) : chunk_(chunk_for(rate)), rate_(sustained(rate)) {}

// A second may also catch a chunk from each direction that was admitted before it began, and one
// whose turn ends after it.
double Throttle::sustained(double rate) {
  return std::max(rate - 3 * static_cast<double>(chunk_for(rate)), rate / 4);
}

void Throttle::admit(Bytes size) {
  if (std::isinf(rate_)) return;
  const Seconds asked = now();
  Seconds turn = 0;
  {
    const std::lock_guard lock(mutex_);
    turn = std::max(next_, asked);
    next_ = turn + static_cast<double>(size) / rate_;
  }
  if (turn <= asked) return;
  std::this_thread::sleep_for(std::chrono::duration<Seconds>(turn - asked));
  waited += now() - asked;
}

Seconds Throttle::waited_on_this_thread() { return waited; }

}  // namespace ebbtide
