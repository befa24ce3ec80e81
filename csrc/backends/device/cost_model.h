#pragma once

#include <unordered_map>

#include "backends/device/launch.h"
#include "backends/device/operator_cost.h"

namespace ebbtide {

// What each operator takes at each set of sizes. For new sizes it estimates that from the nearest
// that have run: time and memory each follow a power law in the sizes that differ, whose exponent
// comes from a second run that differs in the same ones. Not thread-safe.
class CostModel {
 public:
  std::shared_ptr<OperatorCost> cost_of(const Launch& launch);
  void clear() { *this = {}; }

 private:
  struct Run {
    Launch::Sizes sizes;
    std::shared_ptr<OperatorCost> cost;
  };

  static std::optional<OperatorCost::Estimate> estimate(const std::vector<Run>& runs,
                                                        const Launch::Sizes& sizes);

  std::unordered_map<Hash, std::shared_ptr<OperatorCost>> by_signature_;
  std::unordered_map<Hash, std::vector<Run>> by_family_;
};

}  // namespace ebbtide
