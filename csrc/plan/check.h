// For traces and plans that come from users. Each throws PlanError with the reason.
#pragma once

#include "plan/plan.h"

namespace ebbtide {

void check_trace(const Trace& trace);
void check_limits(const Limits& limits);

// Returns the plan with each swap's next use filled in. A plan that is slow or does not fit is
// still valid: the engine makes up for it.
Plan checked(Plan plan, const Trace& trace, const Limits& limits);

}  // namespace ebbtide
