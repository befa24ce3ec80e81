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
  Bytes stranded = 0;            // idle storages that have no recipe and no space on disk
  Context context{};
  Bytes argument_bytes = 0;  // the part of the need that it did not allocate
};

// Stands for the operator where a session cannot even be entered.
const OperatorInfo& entering();

BudgetError refusal(const EngineSession& session, const Shortage& shortage);

}  // namespace ebbtide
