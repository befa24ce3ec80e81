#pragma once

#include "base/errors.h"
#include "engine/engine_session.h"

namespace ebbtide {

struct Shortage {
  const OperatorInfo& what;
  bool replay = false;
  Bytes need = 0;                // at once
  Bytes allowance = 0;           // that it may need besides
  std::vector<Bytes> holders{};  // the sizes that make up the need, as far as they are still known
  Context context{};
  Bytes argument_bytes = 0;  // the part of the need that it did not allocate
};

// Stands for the operator where a session cannot even be entered.
const OperatorInfo& entering();

BudgetError refusal(EngineSession& session, const Shortage& shortage);
// For an operation that does not fit. Unless it `ran_to_its_end`, its need is partly a guess.
BudgetError refusal_of(EngineSession& session, const Operation& operation, bool ran_to_its_end);

}  // namespace ebbtide
