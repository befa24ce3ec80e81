#include "trace/timing.h"

#include <algorithm>
#include <unordered_map>

namespace ebbtide {
namespace {

// What it believes at first, as measured on virtual machines, and how much I/O outweighs that.
constexpr double kFirstShare = 0.25;
constexpr Seconds kFirstEvidence = 0.1;

// An operator that took this many times its kind's median was held up by something else.
constexpr double kOutlier = 3;

Hash shape_of(const Op& op, const Trace& trace) {
  Hash shape = op.signature;
  for (const Use& use : op.uses) shape = mix(shape, trace.slots[use.slot].size());
  return shape;
}

}  // namespace

void settle_times(Trace& trace, Seconds stolen) {
  Seconds total = 0;
  std::unordered_map<Hash, std::vector<Seconds*>> alike;
  for (Op& op : trace.ops) {
    total += op.seconds;
    if (op.replay_seconds) alike[shape_of(op, trace)].push_back(&*op.replay_seconds);
  }
  const double share = total > 0 ? std::max(1 - stolen / total, 0.5) : 1;
  for (Op& op : trace.ops) op.seconds *= share;
  for (auto& [shape, times] : alike) {
    const auto middle = times.begin() + (std::ssize(times) - 1) / 2;
    std::ranges::nth_element(times, middle, {}, [](const Seconds* time) { return *time; });
    const Seconds median = **middle;
    for (Seconds* time : times) *time = median;
  }
}

// Fits seconds = base + share * (io * seconds) within each kind. The noise in `seconds` is on both
// sides, which would inflate a plain regression, so `io` serves as an instrumental variable.
void Interference::learn(const Trace& trace) {
  std::unordered_map<Hash, std::vector<const Op*>> alike;
  for (const Op& op : trace.ops) {
    if (op.io) alike[shape_of(op, trace)].push_back(&op);
  }
  for (auto& [shape, ops] : alike) {
    std::ranges::sort(ops, {}, &Op::seconds);
    const Seconds longest = kOutlier * ops[(ops.size() - 1) / 2]->seconds;
    std::erase_if(ops, [&](const Op* op) { return op->seconds > longest; });
    double mean = 0;
    for (const Op* op : ops) mean += op->io.value_or(0) / static_cast<double>(ops.size());
    for (const Op* op : ops) {
      const double io = op->io.value_or(0);
      lost_ += (io - mean) * op->seconds;
      evidence_ += (io - mean) * io * op->seconds;
    }
  }
}

double Interference::share() const {
  const double fit =
      (lost_ + kFirstShare * kFirstEvidence) / (std::max(evidence_, 0.0) + kFirstEvidence);
  return std::clamp(fit, 0.0, 1.0);
}

}  // namespace ebbtide
