#include "python/activities.h"

#include <ATen/record_function.h>

#include <array>
#include <atomic>

namespace ebbtide {
namespace {

constexpr std::array kProfiledNames = {"ebbtide::swap_out", "ebbtide::swap_in", "ebbtide::drop",
                                       "ebbtide::rebuild",  "ebbtide::stall",   "ebbtide::replay"};

std::atomic<Seconds> stalled_before{0};
std::atomic<Seconds> stalled_since{0};
std::atomic<Bytes> awaited_bytes{0};

class Observed {
 public:
  Observed(Activity activity, Bytes size)
      : size_(size), start_(activity == Activity::kStall ? now() : 0) {
    if (range_.isActive()) {
      const c10::IValue input(size);
      range_.before(kProfiledNames[static_cast<int>(activity)],
                    c10::ArrayRef<const c10::IValue>(&input, 1));
    }
    if (start_ > 0) stalled_since = start_;
  }
  Observed(const Observed&) = delete;
  Observed& operator=(const Observed&) = delete;
  ~Observed() {
    if (start_ == 0) return;
    stalled_since = 0;
    stalled_before += now() - start_;
    awaited_bytes += size_;
  }

 private:
  at::RecordFunction range_{at::RecordScope::FUNCTION};
  const Bytes size_;
  const Seconds start_;
};

}  // namespace

std::shared_ptr<void> observe_activity(Activity activity, Bytes size) try {
  if (activity != Activity::kStall && !at::hasCallbacks()) return nullptr;
  return std::make_shared<Observed>(activity, size);
} catch (const std::bad_alloc&) {
  return nullptr;
}

Waits waits_so_far() {
  const Seconds before = stalled_before;
  const Seconds since = stalled_since;
  return {.stalled = before + (since > 0 ? now() - since : 0), .awaited = awaited_bytes};
}

}  // namespace ebbtide
