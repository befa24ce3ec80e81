#include "plan/budget_model.h"

#include <algorithm>

namespace ebbtide {

Bytes BudgetModel::budget_for(Bytes limit) const {
  const auto needed = static_cast<double>(limit + overhead + fixed_headroom);
  return round_up(static_cast<Bytes>(needed / (1 - headroom_share)), kMiB);
}

Bytes BudgetModel::with_margin(Bytes enough) const {
  // The rest of a process differs a little from run to run, and grows after a refusal. Another run
  // may meet its largest operator before it releases any code.
  if (kind == Kind::kRam) return round_up(enough + released_code + 16 * kMiB + enough / 100, kMiB);
  constexpr Bytes kSegment =
      20 * kMiB;  // which CUDA's allocator reserves for a block of 1 to 10 MiB
  return round_up(enough + enough / 8 + std::min(2 * kSegment, enough / 2), kMiB);
}

Bytes drift(Bytes limit) {
  return std::clamp<Bytes>(limit / 16, 0, 2 * kMiB) + std::max<Bytes>(limit, 0) / 128;
}

}  // namespace ebbtide
