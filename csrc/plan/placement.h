#pragma once

#include "plan/gaps.h"
#include "plan/op_start_times.h"
#include "plan/plan.h"

namespace ebbtide {

// Which of the swapped `gaps` are spent on disk: the longest, until the others fit on the host.
std::vector<bool> choose_for_disk(const Trace& trace, const std::vector<Gap>& gaps,
                                  const Limits& limits, const OpStartTimes& start_times);

}  // namespace ebbtide
