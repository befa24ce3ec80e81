#pragma once

#include "base/errors.h"
#include "runtime/session.h"

namespace ebbtide {

// The error for `what` needing `need` bytes at once, and maybe `allowance` more, where the budget
// has no room for them. `holders` are the sizes that make up the need, as far as they are still
// known.
BudgetError refusal(const Session& session, const OperatorInfo& what, Bytes need, Bytes allowance,
                    std::vector<Bytes> holders);

}  // namespace ebbtide
