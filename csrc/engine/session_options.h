#pragma once

#include "engine/steps/plan_cache.h"
#include "engine/steps/step_timeline.h"

namespace ebbtide {

struct BudgetSize {
  Bytes total = 0;
  Bytes most = 0;  // if not 0, the total grows up to this where an operator would be refused
  Bytes storage_cap = kUnlimited;
};

struct SessionOptions {
  Bytes budget = 0;  // for one device
  DiskOptions disk;
  int threads = 1;                 // that compute
  Bytes storage_cap = kUnlimited;  // on resident storages alone
  bool recompute = true;
  Planning planning = Planning::kInBackground;
  bool only_its_own = false;  // it counts and moves only the storages that are made under it
  Bytes host_budget = 0;      // for all devices together
  Observer observer = nullptr;
  bool placeholder = false;  // see `no_session`
  Bytes most = 0;            // as in BudgetSize
  Bytes min_size = 0;        // smaller storages stay in place

  // Stands in while an engine has no session: nothing is limited, moved or recomputed.
  static SessionOptions no_session() {
    return {.budget = kUnlimited,
            .disk = {.folder = {}, .caps = {.space = 0}},
            .recompute = false,
            .placeholder = true};
  }
};

}  // namespace ebbtide
