#include "trace/scaling.h"

#include <algorithm>
#include <unordered_set>

namespace ebbtide {
namespace {

// Steps that are closer than this differ by noise, such as the share of tokens that an expert gets.
constexpr double kLeastTelling = 0.08;
constexpr double kMostElastic = 3;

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
    // A product takes as long as its most elastic factor, however large the weight.
    double elasticity = 0;
    for (const Use& use : op.uses) elasticity = std::max(elasticity, elasticity_[use.slot]);
    const double factor = std::exp(elasticity * scale);
    op.seconds *= factor;
    op.scratch = times(op.scratch, factor);
    if (op.replay_seconds) *op.replay_seconds *= factor;
  }
  return scaled;
}

bool Scaling::Estimate::add(const Scaling& scaling, const Trace& known, SlotIndex slot,
                            Bytes size) {
  const double elasticity = scaling.elasticity_[slot];
  if (elasticity < 0.5) return false;
  const auto recorded = static_cast<double>(known.slots[slot].size());
  mean_ = (mean_ * expected_ + elasticity * recorded) / (expected_ + recorded);
  expected_ += recorded;
  seen_ += static_cast<double>(size);
  return true;
}

}  // namespace ebbtide
