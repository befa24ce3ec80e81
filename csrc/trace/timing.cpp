#include "trace/timing.h"

#include <algorithm>
#include <cmath>
#include <unordered_map>
#include <utility>

namespace ebbtide {
namespace {

// What it believes at first, as measured on a virtual machine.
constexpr double kFirstShare = 0.3;
constexpr double kFirstVariance = 0.1 * 0.1;

// An operator that took this many times as long as its like was held up by something else.
constexpr double kOutlier = 3;

Hash shape_of(const Op& op, const Trace& trace) {
  Hash shape = op.signature;
  for (const Use& use : op.uses) shape = mix(shape, trace.slots[use.slot].size());
  return shape;
}

}  // namespace

void settle_times(Trace& trace, Seconds interference_seconds) {
  Seconds total = 0;
  std::unordered_map<Hash, std::vector<Seconds*>> alike;
  for (Op& op : trace.ops) {
    total += op.seconds;
    if (op.replay_seconds) alike[shape_of(op, trace)].push_back(&*op.replay_seconds);
  }
  const double share = total > 0 ? std::max(1 - interference_seconds / total, 0.5) : 1;
  for (Op& op : trace.ops) op.seconds *= share;
  for (auto& [shape, times] : alike) {
    const auto middle = times.begin() + (std::ssize(times) - 1) / 2;
    std::ranges::nth_element(times, middle, {}, [](const Seconds* time) { return *time; });
    const Seconds median = **middle;
    for (Seconds* time : times) *time = median;
  }
}

// Fits seconds = base + share * (io * seconds) to each operator and the last one of its kind, since
// a machine's speed drifts. The noise in `seconds` is on both sides, which would inflate a plain
// regression, so `io` serves as an instrumental variable.
void Interference::learn(const Trace& trace) {
  std::unordered_map<Hash, const Op*> last;
  for (const Op& op : trace.ops) {
    if (!op.io) continue;
    const Op* before = std::exchange(last[shape_of(op, trace)], &op);
    if (before == nullptr || !before->io) continue;
    if (op.seconds > kOutlier * before->seconds || before->seconds > kOutlier * op.seconds)
      continue;
    const double more_io = *op.io - *before->io;
    const Seconds lost = more_io * (op.seconds - before->seconds);
    lost_ += lost;
    variance_ += lost * lost;
    evidence_ += more_io * (*op.io * op.seconds - *before->io * before->seconds);
  }
}

// The fit and the first belief, each weighted by its precision.
double Interference::share() const {
  if (evidence_ <= 0) return kFirstShare;
  // Each operator is in two pairs, which are therefore not independent.
  const double doubt = 2 * variance_ / (evidence_ * evidence_);
  const double trust = kFirstVariance / (kFirstVariance + doubt);
  return std::clamp(std::lerp(kFirstShare, lost_ / evidence_, trust), 0.0, 1.0);
}

}  // namespace ebbtide
