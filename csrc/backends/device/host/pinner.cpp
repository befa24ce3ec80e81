#include "backends/device/host/pinner.h"

#include <algorithm>

namespace ebbtide {
namespace {

// A host that never gets ahead of the device spends this share of the time on it all the same.
constexpr double kLeastShare = 0.03;
// In slabs' times. What is left after a slab covers the stretches in which the host falls behind.
constexpr double kLeastLead = 2;
constexpr int kMarksPerSlab = 4;
constexpr Seconds kClosestMarks = 1e-3;

}  // namespace

void Pinner::aim_at(Bytes size, double speed) {
  if (size <= store_.pool().held()) return;
  goal_ = std::max(goal_, size);
  slab_seconds_ = static_cast<double>(store_.largest_piece()) / speed;
}

void Pinner::advance(Seconds clock) {
  if (goal_ == 0 || clock < last_mark_ + std::max(slab_seconds_ / kMarksPerSlab, kClosestMarks)) {
    return;
  }
  last_mark_ = clock;
  marks_.push_back({device_.record_event(device_.current_stream()), clock});
  const auto is_ahead = [&] { return lead(clock) >= kLeastLead * slab_seconds_; };
  if (!is_ahead() && kLeastShare * (clock - last_pin_) < slab_seconds_) return;
  last_pin_ = clock;
  do {
    if (store_.pool().held() >= goal_ || !store_.pin_more()) {
      goal_ = 0;
      return marks_.clear();
    }
  } while (is_ahead());
}

Seconds Pinner::lead(Seconds clock) {
  while (!marks_.empty() && marks_.front().event->reached()) marks_.pop_front();
  return marks_.empty() ? 0 : clock - marks_.front().clock;
}

}  // namespace ebbtide
