#include "backends/device/cost_model.h"

#include <algorithm>
#include <cmath>

namespace ebbtide {
namespace {

constexpr std::size_t kMostSignatures = 1U << 16U;
constexpr std::size_t kMostRuns = 256;  // of a family
// With nothing to go by, an operator is taken to touch its bytes at this speed.
constexpr double kGuessedSpeed = 500e9;
constexpr Seconds kGuessedLaunch = 5e-6;
// Two runs whose scales are closer than this say more about noise than about the exponent.
constexpr double kLeastApart = 0.05;
constexpr double kMostExponent = 3;
// Beyond sizes this many times a run's, a small error in the exponent would ask for all memory.
constexpr double kFarthest = 8;
constexpr double kMargin = 1.02;  // the allocator rounds sizes up

// From a run's sizes to the new ones.
struct Difference {
  int count = 0;     // of the sizes that differ
  Hash which = 0;    // they are
  double scale = 0;  // the mean logarithm of their ratios
  bool even = true;  // whether all change by about that much, as they do with one length

  bool operator<(const Difference& other) const {
    return std::tuple(!even, count, std::abs(scale)) <
           std::tuple(!other.even, other.count, std::abs(other.scale));
  }
};

Difference difference(const Launch::Sizes& from, const Launch::Sizes& to) {
  Difference found;
  for (std::size_t i = 0; i < from.size(); ++i) {
    if (from[i] == to[i]) continue;
    const double scale = std::log(static_cast<double>(std::max<std::int64_t>(to[i], 1)) /
                                  static_cast<double>(std::max<std::int64_t>(from[i], 1)));
    found.even = found.even && (found.count == 0 || std::abs(scale - found.scale) < kLeastApart);
    found.scale += (scale - found.scale) / ++found.count;
    found.which = mix(found.which, i);
  }
  return found;
}

double exponent(double near, double far, double apart) {
  return std::clamp(std::log(std::max(near, 1e-9) / std::max(far, 1e-9)) / apart, 0.0,
                    kMostExponent);
}

}  // namespace

std::shared_ptr<OperatorCost> CostModel::cost_of(const Launch& launch) {
  if (by_signature_.size() >= kMostSignatures) by_signature_.clear();
  std::shared_ptr<OperatorCost>& cost = by_signature_[launch.signature];
  if (cost) return cost;

  std::vector<Run>& runs = by_family_[mix(launch.family, launch.sizes.size())];
  const Seconds guess = kGuessedLaunch + static_cast<double>(launch.touched) / kGuessedSpeed;
  const OperatorCost::Estimate estimated =
      estimate(runs, launch.sizes).value_or(OperatorCost::Estimate{.seconds = guess});
  cost = std::make_shared<OperatorCost>(estimated);
  if (!launch.sizes.empty() && !estimated.interpolated && runs.size() < kMostRuns) {
    runs.push_back({launch.sizes, cost});
  }
  return cost;
}

std::optional<OperatorCost::Estimate> CostModel::estimate(const std::vector<Run>& runs,
                                                          const Launch::Sizes& sizes) {
  std::vector<std::pair<Difference, OperatorCost*>> known;
  for (const Run& run : runs) {
    if (run.cost->is_measured()) known.emplace_back(difference(run.sizes, sizes), run.cost.get());
  }
  if (known.empty()) return std::nullopt;
  std::ranges::stable_sort(
      known, [](const auto& one, const auto& other) { return one.first < other.first; });
  const Difference near = known.front().first;
  const Seconds seconds = known.front().second->seconds();
  const auto growth = static_cast<double>(known.front().second->growth.value_or(0));

  const auto is_in_line = [&](const auto& run) {
    return run.first.which == near.which && std::abs(run.first.scale - near.scale) >= kLeastApart;
  };
  auto far = std::ranges::find_if(
      known, [&](const auto& run) { return is_in_line(run) && run.first.scale * near.scale < 0; });
  const bool between = far != known.end();
  if (!between) far = std::ranges::find_if(known, is_in_line);

  double time_exponent = 1;
  double growth_exponent = 1;
  if (far != known.end()) {
    const double apart = far->first.scale - near.scale;
    time_exponent = exponent(seconds, far->second->seconds(), apart);
    growth_exponent = exponent(growth, static_cast<double>(far->second->growth.value_or(0)), apart);
  }
  const bool knows_growth = near.even && (between || near.scale <= std::log(kFarthest));
  return OperatorCost::Estimate{
      .seconds = seconds * std::exp(time_exponent * near.scale),
      .growth = knows_growth
                    ? std::optional(static_cast<Bytes>(std::min(
                          kMargin * growth * std::exp(growth_exponent * near.scale), 0x1p50)))
                    : std::nullopt,
      .blocks = known.front().second->blocks,
      .interpolated = between && near.even};
}

}  // namespace ebbtide
