#include "engine/refusal.h"

#include <algorithm>
#include <array>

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

// Whether the operator works on a batch. Building, loading and converting a model do not, nor does
// an optimizer's step, and all of those run without gradients or have no large argument.
bool has_batch(const OperatorInfo& what, const Context& context, Bytes argument_bytes) {
  constexpr std::array kOfLayers = {"mm",         "conv",       "attention",  "softmax",
                                    "layer_norm", "batch_norm", "group_norm", "embedding",
                                    "pool",       "loss"};
  const auto is_named = [&](const char* word) { return what.name.find(word) != std::string::npos; };
  const bool makes_or_fills = argument_bytes == 0 || !what.allocates;
  return context.node || std::ranges::any_of(kOfLayers, is_named) ||
         (context.records_gradients && !makes_or_fills);
}

}  // namespace

const OperatorInfo& entering() {
  static const OperatorInfo kEntering{.name = "this process"};
  return kEntering;
}

BudgetError refusal_of(EngineSession& session, const Operation& operation, bool ran_to_its_end) {
  std::vector<Bytes> holders;
  for (const Pin& pin : operation.pinned) {
    const Storage* storage = session.storages().find(pin.storage);
    if (storage != nullptr && !storage->oversized &&
        (pin.allocated || storage->unmovable == UnmovableReason::kNone)) {
      holders.push_back(storage->size());
    }
  }
  // Storages whose addresses are still on loan cannot make way, and so are needed at once too.
  Bytes on_loan = 0;
  for (const Storage& storage : session.storages().all()) {
    if (storage.held > 0 && storage.takes_memory() && storage.unmovable == UnmovableReason::kNone &&
        !operation.pins(storage)) {
      on_loan += holders.emplace_back(storage.size());
    }
  }
  const Bytes arguments = operation.argument_bytes + on_loan;
  const Bytes need = operation.need() + on_loan;
  // What it has yet to allocate is unknown, and seldom more than its arguments.
  const bool unknown = !ran_to_its_end && operation.info.allocates && !operation.info.in_blocks;
  session.budget().measure_fully();
  return refusal(session,
                 {.what = operation.info,
                  .replay = operation.recomputes,
                  .need = need,
                  .allowance = unknown ? arguments + (operation.info.reorders ? need : 0) : 0,
                  .holders = std::move(holders),
                  .context = operation.context,
                  .argument_bytes = arguments});
}

BudgetError refusal(EngineSession& session, const Shortage& shortage) {
  const auto& [what, replay, need, allowance, holders, context, argument_bytes] = shortage;
  const Bytes stranded = session.evictor().stranded();
  const Budget& budget = session.budget();
  const Budget::Words words = budget.words();
  const bool own = session.counts_only_its_own();
  const Bytes total = own ? budget.storage_cap() : budget.total();
  BytesByReason stuck = session.unmanaged();
  stuck["headroom"] = budget.headroom();
  if (own) std::erase_if(stuck, [](const auto& entry) { return entry.first != "kept"; });
  if (stranded > 0) stuck["tensors that cannot be recomputed and have no disk space"] = stranded;
  std::string reasons;
  Bytes stuck_size = 0;
  for (const auto& [reason, size] : stuck) {
    reasons += (reasons.empty() ? "" : "; ") + reason + ": " + format_size(size);
    stuck_size += size;
  }
  const Bytes needed = budget.model().with_margin(std::max(need + allowance + stuck_size, total));

  std::string text = "ebbtide: a " + std::string(words.tier) + " budget of " + format_size(total) +
                     words.place + (own ? " for the session's own tensors" : "") + " is too small";
  if (words.obstacle != nullptr) text += words.obstacle;
  text += need > 0 ? (replay ? ". Recomputing " : ". ") + what.name +
                         (allowance > 0 ? " needs more than " : " needs ") + format_size(need) +
                         " at once" + list_holders(holders, need)
                   : " for " + what.name;
  if (!stuck.empty()) {
    text += (need > 0 ? ", and " : ": ") + format_size(stuck_size) + " of " + words.whole +
            " cannot be moved (" + reasons + ")";
  }
  text += '.';
  if (!own) text += budget.explain(stuck);
  text += '\n';
  text += words.remedy != nullptr ? words.remedy + std::string(" and use") : "Use";
  text += " a budget of at least " + std::to_string(needed / kMiB) + " MiB";
  if (stranded > 0) text += std::string(", or a larger ") + words.below + " budget";
  const bool helps = std::string_view(what.advice) != OperatorInfo::kSmallerBatch ||
                     (stuck_size < total && has_batch(what, context, argument_bytes));
  text += need > 0 && helps ? std::string(", or ") + what.advice + "." : ".";
  return {text + "\n(In torch's words: " + words.out_of_memory + ".)", needed};
}

}  // namespace ebbtide
