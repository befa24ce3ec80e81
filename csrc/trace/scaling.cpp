#include "trace/scaling.h"

#include <algorithm>
#include <unordered_set>

namespace ebbtide {
namespace {

// Steps that are closer than this differ by noise, such as the share of tokens that an expert gets.
constexpr double kLeastTelling = 0.08;
constexpr double kLeastTellingOfTime = 0.25;
constexpr double kLeastElastic = 0.5;
constexpr double kMostElastic = 3;
// A storage that is farther off than this has been taken for another.
constexpr double kMostGrowth = 64;

// Calls `function` with each pair of slots that play one part in two traces of one structure.
template <typename Function>
void for_each_pair(const Trace& one, const Trace& other, Function function) {
  for (OpIndex op = 0; op < std::min(one.size(), other.size()); ++op) {
    const std::vector<Use>& ours = one.ops[op].uses;
    const std::vector<Use>& theirs = other.ops[op].uses;
    for (std::size_t i = 0; i < std::min(ours.size(), theirs.size()); ++i) {
      function(ours[i].slot, theirs[i].slot);
    }
  }
}

double ratio(Bytes one, Bytes other) {
  return static_cast<double>(std::max<Bytes>(one, 1)) /
         static_cast<double>(std::max<Bytes>(other, 1));
}

Bytes times(Bytes size, double factor) {
  return static_cast<Bytes>(static_cast<double>(size) * factor);
}

}  // namespace

Scaling::Scaling(const Trace& known) {
  std::unordered_set<Bytes> lasting;
  for (const Slot& slot : known.slots) {
    if (slot.carried() || slot.survives()) lasting.insert(slot.size());
  }
  for (const Slot& slot : known.slots) elasticity_.push_back(lasting.contains(slot.size()) ? 0 : 1);
}

bool Scaling::learn(const Trace& known, const Trace& other) {
  double scale = 0;
  const bool sizes_changed = learn_sizes(known, other, scale);
  return learn_times(known, other, scale) || sizes_changed;
}

// A product takes as long as its most elastic factor, however large the weight.
double Scaling::elasticity_of(const Op& op) const {
  double elasticity = 0;
  for (const Use& use : op.uses) elasticity = std::max(elasticity, elasticity_[use.slot]);
  return elasticity;
}

bool Scaling::learn_times(const Trace& known, const Trace& other, double scale) {
  if (std::abs(scale) < std::max(kLeastTellingOfTime, 1.5 * timed_at_)) return false;
  timed_at_ = std::abs(scale);
  std::unordered_map<Hash, std::pair<Seconds, Seconds>> times;  // expected and measured
  for (OpIndex op = 0; op < std::min(known.size(), other.size()); ++op) {
    const double elasticity = elasticity_of(known.ops[op]);
    if (elasticity < kLeastElastic) continue;
    auto& [expected, measured] = times[known.ops[op].signature];
    expected += known.ops[op].seconds * std::exp(elasticity * scale);
    measured += other.ops[op].seconds;
  }
  Seconds error = 0;
  Seconds total = 0;
  for (const auto& [signature, time] : times) {
    const auto [expected, measured] = time;
    if (expected <= 0 || measured <= 0) continue;
    double& more = time_elasticity_[signature];
    error += std::abs(measured - expected * std::exp(more * scale));
    total += measured;
    more = std::clamp(std::log(measured / expected) / scale, -1.0, 1.0);
  }
  return error > total / 10;
}

double Scaling::scale_of(const Trace& known, const Trace& other) const {
  Estimate estimate;
  for_each_pair(known, other, [&](SlotIndex ours, SlotIndex theirs) {
    estimate.add(*this, known, ours, other.slots[theirs].size());
  });
  return estimate.scale();
}

bool Scaling::learn_sizes(const Trace& known, const Trace& other, double& scale) {
  std::vector<double> growth(known.slots.size());
  std::vector<double> changes;
  for_each_pair(known, other, [&](SlotIndex ours, SlotIndex theirs) {
    growth[ours] = std::log(ratio(other.slots[theirs].size(), known.slots[ours].size()));
    if (growth[ours] != 0) changes.push_back(growth[ours]);
  });
  if (changes.empty()) return false;
  const auto middle = changes.begin() + std::ssize(changes) / 2;
  std::ranges::nth_element(changes, middle);
  if (std::abs(*middle) < kLeastTelling) return false;
  scale = *middle;

  double moved = 0;
  double total = 0;
  std::vector<double> learnt;
  for (std::size_t slot = 0; slot < growth.size(); ++slot) {
    learnt.push_back(std::clamp(growth[slot] / *middle, 0.0, kMostElastic));
    const auto size = static_cast<double>(known.slots[slot].size());
    moved += size * std::abs(learnt[slot] - elasticity_[slot]);
    total += size;
  }
  if (moved < total / 20) return false;
  elasticity_ = std::move(learnt);
  return true;
}

void Scaling::inherit(const Trace& known, const Scaling& earlier, const Trace& earlier_trace) {
  time_elasticity_ = earlier.time_elasticity_;
  timed_at_ = earlier.timed_at_;
  for_each_pair(known, earlier_trace, [&](SlotIndex ours, SlotIndex theirs) {
    elasticity_[ours] = earlier.elasticity_[theirs];
  });
}

Trace Scaling::apply(const Trace& known, double scale) const {
  Trace scaled = known;
  for (std::size_t i = 0; i < scaled.slots.size(); ++i) {
    scaled.slots[i].storage.size = times(known.slots[i].size(), std::exp(elasticity_[i] * scale));
  }
  for (Op& op : scaled.ops) {
    double elasticity = elasticity_of(op);
    op.scratch = times(op.scratch, std::exp(elasticity * scale));
    const auto more = time_elasticity_.find(op.signature);
    if (elasticity >= kLeastElastic && more != time_elasticity_.end()) elasticity += more->second;
    const double factor = std::exp(elasticity * scale);
    op.seconds *= factor;
    if (op.replay_seconds) *op.replay_seconds *= factor;
  }
  return scaled;
}

bool Scaling::Estimate::add(const Scaling& scaling, const Trace& known, SlotIndex slot,
                            Bytes size) {
  const double elasticity = scaling.elasticity_[slot];
  if (elasticity < kLeastElastic) return false;
  const auto recorded = static_cast<double>(known.slots[slot].size());
  if (std::abs(std::log(ratio(size, known.slots[slot].size()))) >
      elasticity * std::log(kMostGrowth))
    return false;
  mean_ = (mean_ * expected_ + elasticity * recorded) / (expected_ + recorded);
  expected_ += recorded;
  seen_ += static_cast<double>(size);
  return true;
}

}  // namespace ebbtide
