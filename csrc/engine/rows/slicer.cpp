#include "engine/rows/slicer.h"

#include "base/errors.h"
#include "engine/engine.h"
#include "engine/refusal.h"
#include "plan/row_blocks.h"

namespace ebbtide {
namespace {

// Until a chain has run, it is taken to make its result at this speed.
constexpr double kGuessedChainSpeed = 20e9;
// A deferred call keeps copies of the arguments whose changes the engine cannot see, up to this
// much. No room is made for them in RAM, so they must fit the headroom.
constexpr Bytes kMostCopied = 8 * kMiB;

bool is_deferred_with_recipe(const Storage* storage) {
  return storage != nullptr && storage->deferred && storage->version->recipe;
}

bool sees_every_write(const Storage& storage) {
  return storage.watched() && storage.writers == 0 &&
         storage.unmovable != UnmovableReason::kCollective;
}

}  // namespace

Slicer::Way Slicer::choose(const Request& request, std::span<const Operand> operands,
                           RowInputs& inputs) {
  // A build may be overwriting one of the leaves.
  const auto is_being_built = [&](const Operand& operand) {
    const Storage* storage = engine_.storages().find(operand.bytes.data);
    return storage != nullptr && storage->deferred && storage->version->wanted > 0;
  };
  while (std::ranges::any_of(operands, is_being_built)) {
    engine_.ops().wait_for_others(Operation(request.info));
  }
  if (!engine_.recomputes() || !engine_.bind(request.context) ||
      engine_.session().prover().verdict(request.key) == Prover::Verdict::kFailed) {
    return Way::kWhole;
  }

  const Arguments arguments = examine(request, operands);
  const Way way = way_for(request, arguments);
  if (way == Way::kWhole) {
    engine_.session().expect_row_wise(request.whole_kind, request.key);
    return way;
  }
  for (Storage* storage : arguments.storages) {
    if (is_deferred_with_recipe(storage)) {
      inputs.add_deferred(*storage);
    } else if (storage != nullptr && (way == Way::kInBlocks || sees_every_write(*storage))) {
      inputs.add_leaf(*storage);
    } else {
      inputs.add_other();
    }
  }
  if (way == Way::kInBlocks || request.in_place || request.forced) return way;
  std::vector<Bytes> leaves;
  for (const auto& leaf : inputs.leaves()) leaves.push_back(leaf->size);
  return is_too_heavy(leaves, request.result, engine_.session().room()) ? Way::kBuilt : way;
}

Slicer::Arguments Slicer::examine(const Request& request, std::span<const Operand> operands) {
  Arguments arguments;
  Bytes copied = request.copied;
  if (request.unread) {
    arguments.size = request.unread->bytes.size;
    if (is_deferred_with_recipe(engine_.resolve(*request.unread)))
      arguments.deferred = arguments.size;
  }
  for (const Operand& operand : operands) {
    Storage* storage = engine_.resolve(operand);
    if (storage == nullptr || std::ranges::count(arguments.storages, storage) == 0) {
      arguments.size += storage != nullptr ? storage->size() : operand.bytes.size;
    }
    arguments.storages.push_back(storage);
    if (is_deferred_with_recipe(storage)) {
      arguments.deferred = std::max(arguments.deferred, storage->size());
    } else if (storage == nullptr || !sees_every_write(*storage)) {
      arguments.deferrable &= storage == nullptr || storage->addressable;
      copied += operand.bytes.size;
    }
  }
  arguments.deferrable &= copied <= kMostCopied;
  return arguments;
}

Slicer::Way Slicer::way_for(const Request& request, const Arguments& arguments) const {
  // It has no bytes to read in blocks, and may be due to be filled when it is loaded.
  const auto is_untouched = [](const Storage* storage) {
    return storage != nullptr && storage->untouched;
  };
  if (std::ranges::any_of(arguments.storages, is_untouched)) return Way::kWhole;
  const bool deferrable = request.deferrable && arguments.deferrable;
  if (request.in_place) {
    const bool on_deferred = is_deferred_with_recipe(arguments.storages.front());
    return deferrable && on_deferred ? Way::kDeferred : Way::kWhole;
  }
  if (request.forced) return deferrable ? Way::kDeferred : Way::kInBlocks;
  const auto is_oversized = [](const Storage* storage) {
    return storage != nullptr && storage->oversized;
  };
  if (arguments.deferred == 0 && std::ranges::any_of(arguments.storages, is_oversized)) {
    return Way::kWhole;  // it streams through the spill file's mapping
  }

  engine_.session().guess_deferral(request.key, request.in_graph ? request.result : 0);
  const RowChoice choice = choose_for_rows({.arguments = arguments.size + request.scratch,
                                            .deferred = arguments.deferred,
                                            .result = request.result,
                                            .in_graph = request.in_graph,
                                            .planned = engine_.session().defers(request.key)},
                                           engine_.session().room());
  if (choice == RowChoice::kWhole) return Way::kWhole;
  if (choice == RowChoice::kInBlocks) return Way::kInBlocks;
  if (deferrable) return Way::kDeferred;
  return choice == RowChoice::kDeferIfPossible ? Way::kWhole : Way::kInBlocks;
}

Storage* Slicer::defer(const Request& request, const RowInputs& inputs,
                       std::unique_ptr<Replay>& chain) {
  Storage* storage =
      engine_.recomputes() ? engine_.backend().reserve(chain->rows()->result_bytes()) : nullptr;
  if (storage == nullptr) return nullptr;
  storage->deferred = true;
  storage->activation = request.in_graph && !request.context.node;
  if (attach_recipe(*storage, inputs, chain)) return storage;
  engine_.remove(*storage);
  return nullptr;
}

bool Slicer::defer_in_place(const Operand& target, const RowInputs& inputs,
                            std::unique_ptr<Replay>& chain) {
  Storage* storage = engine_.storages().find(target.bytes.data);
  if (!is_deferred_with_recipe(storage) || storage->version->wanted > 0 ||
      storage->version->recipe->replay->rows()->root() != inputs.source(0).chain ||
      !attach_recipe(*storage, inputs, chain)) {
    return false;
  }
  ++storage->writes;
  return true;
}

bool Slicer::attach_recipe(Storage& storage, const RowInputs& inputs,
                           std::unique_ptr<Replay>& chain) {
  Backend& backend = engine_.backend();
  // The operator may fit in no other way, so it gets its recipe even if no others could be
  // forgotten.
  engine_.recipes().make_space(engine_.session().budget().total());
  std::vector<Recipe::Input> reads;
  for (const auto& leaf : inputs.leaves()) {
    if (leaf->holder != nullptr && !backend.watch(*leaf->holder)) return false;
    reads.push_back({.version = leaf});
  }
  if (!backend.watch(storage) || !chain->make_copies()) return false;
  for (const auto& leaf : inputs.leaves()) {
    if (leaf->holder == nullptr || leaf->holder->retained) continue;
    leaf->holder->feeds_rows = true;
    backend.on_new_leaf(*leaf->holder);
  }

  const Seconds guess = static_cast<double>(storage.size()) / kGuessedChainSpeed;
  const auto recipe =
      std::make_shared<Recipe>(engine_.recipes(), std::move(chain), std::move(reads), guess);
  if (storage.version) engine_.recomputer().invalidate_version(*storage.version);
  const std::shared_ptr<Version>& version = RecipeBook::version_of(storage);
  version->recipe = recipe;
  recipe->results.push_back(version);
  storage.deferred_in = engine_.session().count_sliced(storage.size());
  return true;
}

void Slicer::build_deferred(Operation& operation, std::span<const Operand> operands) {
  for (const Operand& operand : operands) {
    const Storage* storage = engine_.storages().find(operand.bytes.data);
    if (!is_deferred_with_recipe(storage)) continue;
    const Bytes scratch = storage->version->recipe->replay->rows()->scratch_bytes();
    try {
      build(operation.context, std::shared_ptr(storage->version));
    } catch (const BudgetError&) {
      // The operator that needs it whole is the cause, and needs more than the chain does.
      for (const Operand& each : operands) {
        if (Storage* found = engine_.storages().find(each.bytes.data)) {
          pin_argument(operation, *found);
        }
      }
      engine_.begin(operation);
      operation.peak_allocated = scratch;
      throw refusal_of(engine_.session(), operation, false);
    }
  }
}

void Slicer::build(const Context& context, const std::shared_ptr<Version>& target) {
  const std::shared_ptr<Recipe> recipe = target->recipe;
  const RowChain& chain = *recipe->replay->rows();
  const LeafLoader::Layout layout = engine_.leaves().lay_out(*recipe, /*own_holds=*/0);
  const bool overwrites = layout.overwritten != nullptr;

  std::optional<Operation> operation(std::in_place, recipe->replay->info());
  operation->context = context;
  engine_.leaves().begin(*operation, layout);
  operation->peak_allocated = chain.scratch_bytes() + (overwrites ? 0 : target->size);
  try {
    engine_.backend().rebuild(*operation, {&target, 1});
  } catch (...) {
    engine_.end(*operation);
    throw;
  }
  recipe->seconds = engine_.session().seconds_of(*operation);

  // In the trace the leaf dies before the result is born, since the two never take memory at once.
  if (overwrites) {
    engine_.end(*operation);
    operation.emplace(recipe->replay->info()).context = context;
    engine_.leaves().begin(*operation, {});
  }
  if (Storage* built = target->holder; built != nullptr && !built->deferred) {
    built->facts.born = engine_.session().clock();
    pin_result(*operation, *built);
  }
  if (!overwrites && layout.complete) operation->replay_seconds = recipe->seconds;
  engine_.end(*operation);
}

}  // namespace ebbtide
