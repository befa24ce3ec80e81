#pragma once

#include <stop_token>

#include "plan/plan.h"

namespace ebbtide {

// A sketch tries only a few drafts. It takes about a tenth of the time, and may be slower to run.
enum class Effort { kFull, kSketch };

// Chooses the swaps and drops that keep a step within the limits in the least predicted time. If no
// plan fits, it comes as close as it can. Pure, and O(n log n) in the trace's uses. When asked to
// stop, it returns the best plan so far. A sketch also tries the drops in `hint`, which are from a
// plan for the same trace at another size or limit.
Plan make_plan(const Trace& trace, const Limits& limits, const std::stop_token& stop = {},
               Effort effort = Effort::kFull, const std::vector<Drop>& hint = {});

}  // namespace ebbtide
