#include "engine/rows/leaf_loader.h"

#include "engine/engine.h"

namespace ebbtide {
namespace {

// Whether only `target` still needs the leaf's bytes.
bool is_spent(const Version& leaf, const Version& target, int own_holds) {
  const Storage* holder = leaf.holder;
  if (holder == nullptr || !holder->retained || holder->in_use() || holder->block->exposed() ||
      leaf.wanted > own_holds || leaf.size != target.size) {
    return false;
  }
  return std::ranges::all_of(RecipeBook::dependents(leaf),
                             [&](const Storage* dependent) { return dependent == target.holder; });
}

}  // namespace

LeafLoader::Layout LeafLoader::lay_out(const Recipe& recipe, int own_holds) const {
  const RowChain& chain = *recipe.replay->rows();
  const std::shared_ptr<Version> target = recipe.results.front().lock();
  std::vector<std::shared_ptr<Version>> leaves;
  std::shared_ptr<Version> overwritten;
  for (const Recipe::Input& input : recipe.inputs) {
    const Version& leaf = *leaves.emplace_back(input.version);
    if (recipe.is_deferred() && !overwritten && is_spent(leaf, *target, own_holds) &&
        chain.can_overwrite(leaf)) {
      overwritten = input.version;
    }
  }
  return lay_out(leaves, chain, std::move(overwritten));
}

// It goes by sizes alone, so that each step's trace is the same.
LeafLoader::Layout LeafLoader::lay_out(Versions leaves, const RowChain& chain,
                                       std::shared_ptr<Version> overwritten) const {
  Layout layout{.extra = chain.scratch_bytes() + (overwritten ? 0 : chain.result_bytes())};
  // With a margin for the allocator's gaps.
  Bytes room =
      engine_.session().room() / 32 * 31 - layout.extra - (overwritten ? overwritten->size : 0);
  std::vector<std::shared_ptr<Version>> by_size(leaves.begin(), leaves.end());
  std::ranges::stable_sort(by_size, {}, &Version::size);
  for (const auto& leaf : by_size) {
    // A small one would take as much in blocks.
    const bool small = leaf->size <= chain.scratch_bytes() / 8;
    const bool fits = leaf == overwritten || (room -= leaf->size) >= 0 || small;
    if (fits && leaf->holder != nullptr) {
      layout.resident.push_back(leaf->holder);
    } else {
      layout.complete = false;
    }
  }
  layout.overwritten = std::move(overwritten);
  return layout;
}

void LeafLoader::begin(Operation& operation, const Layout& layout) {
  const std::vector<Operand> reads(layout.resident.size());
  engine_.begin(operation, layout.resident, reads);
  if (operation.bound) engine_.evictor().look_ahead();
}

void LeafLoader::load(Operation& operation, const Layout& layout) {
  for (Storage* leaf : layout.resident) pin_argument(operation, *leaf);
  operation.peak_allocated = layout.extra;
  engine_.backend().reserve_and_load(operation, layout.extra, {});
  engine_.ops().wait_for_transfers(operation);
  engine_.await_loads(operation);
  for_each_pinned(engine_.storages(), operation, [&](Storage& leaf) {
    engine_.backend().prepare(leaf, operation, /*writes=*/false);
  });
}

void LeafLoader::use(Operation& operation, Versions leaves, const RowChain& chain) {
  engine_.ops().await_own_settings(operation);
  begin(operation, lay_out(leaves, chain, nullptr));
  if (const std::exception_ptr failure = engine_.take_failure()) std::rethrow_exception(failure);
  if (std::ranges::any_of(leaves, &Version::missing)) engine_.backend().rebuild(operation, leaves);
  load(operation, lay_out(leaves, chain, nullptr));
  operation.started = engine_.session().work_clock();
}

std::byte* LeafLoader::address_of(const Operation& operation, const Version& leaf) {
  return operation.pins(*leaf.holder) ? engine_.backend().address_of(*leaf.holder) : nullptr;
}

void LeafLoader::read(const Version& leaf, Bytes offset, os::Span to) {
  Storage& storage = *leaf.holder;
  engine_.storages().finish(storage);
  engine_.backend().read(storage, offset, to);
  if (storage.state == State::kSwapped) engine_.storages().count_streamed(to.size);
}

}  // namespace ebbtide
