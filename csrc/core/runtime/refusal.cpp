#include "runtime/refusal.h"

#include <algorithm>
#include <numeric>

namespace ebbtide {
namespace {

constexpr int kMostHoldersNamed = 3;

// Such as "2 storages of 392.00 MiB, 1 of 6.00 MiB, 12.00 MiB more in scratch and others".
std::string list_holders(std::vector<Bytes> sizes, Bytes need) {
  std::ranges::sort(sizes, std::greater());
  std::string text;
  auto next = sizes.begin();
  for (int named = 0; named < kMostHoldersNamed && next != sizes.end(); ++named) {
    const auto count = std::count(next, sizes.end(), *next);
    const char* noun = named > 0 ? "" : count == 1 ? " storage" : " storages";
    text += (named > 0 ? ", " : "") + std::to_string(count) + noun + " of " + format_size(*next);
    need -= count * *next;
    next += count;
  }
  if (text.empty()) return text;
  if (need > 0) text += ", and " + format_size(need) + " in scratch and others";
  return " (" + text + ")";
}

}  // namespace

BudgetError refusal(const Session& session, const Shortage& shortage) {
  const auto& [what, replay, need, allowance, holders, stranded] = shortage;
  const Budget& budget = session.budget();
  BytesByReason stuck = session.unmanaged();
  stuck["headroom"] = budget.headroom();
  if (stranded > 0) stuck["tensors that cannot be recomputed and have no disk space"] = stranded;
  std::string reasons;
  Bytes stuck_size = 0;
  for (const auto& [reason, size] : stuck) {
    reasons += (reasons.empty() ? "" : "; ") + reason + ": " + format_size(size);
    stuck_size += size;
  }
  // The rest of the process differs a little from run to run, and grows after the refusal.
  const Bytes enough = std::max(need + allowance + stuck_size, budget.total());
  const Bytes needed = round_up(enough + 16 * kMiB + enough / 100, kMiB);

  std::string text = "ebbtide: a RAM budget of " + format_size(budget.total()) + " is too small";
  if (budget.bound_by_data_limit()) text += " under this process's `ulimit -d`";
  text += need > 0 ? (replay ? ". Recomputing " : ". ") + what.name +
                         (allowance > 0 ? " needs more than " : " needs ") + format_size(need) +
                         " at once" + list_holders(holders, need) + ", and "
                   : " for " + what.name + ": ";
  text += format_size(stuck_size) + " of the process cannot be moved (" + reasons + ").\n";
  text += budget.bound_by_data_limit() ? "Raise that limit and use" : "Use";
  text += " a budget of at least " + std::to_string(needed / kMiB) + " MiB";
  if (stranded > 0) text += ", or a larger disk budget";
  return {text + (need > 0 ? std::string(", or ") + what.advice + "." : "."), needed};
}

}  // namespace ebbtide
