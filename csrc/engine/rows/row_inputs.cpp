#include "engine/rows/row_inputs.h"

#include "engine/engine.h"

namespace ebbtide {

RowInputs::~RowInputs() {
  if (leaves().empty()) return;
  const std::lock_guard held(engine_.lock());
  for (const auto& leaf : leaves()) --leaf->awaited_by_rows;
  leaves_.clear();
  engine_.recomputer().discard_unneeded();
  engine_.lock().notify_all();
}

void RowInputs::add_leaf(Storage& storage) {
  const std::shared_ptr<Version>& version = RecipeBook::version_of(storage);
  // No replay would give its uninitialised bytes again.
  if (!version->defined) version->recipe.reset();
  sources_.push_back({.leaf = version.get()});
  hold(version);
}

void RowInputs::add_deferred(const Storage& storage) {
  const Recipe& recipe = *storage.version->recipe;
  sources_.push_back({.chain = recipe.replay->rows()->root()});
  for (const Recipe::Input& input : recipe.inputs) hold(input.version);
}

void RowInputs::hold(const std::shared_ptr<Version>& leaf) {
  if (std::ranges::count(leaves(), leaf) > 0) return;
  leaves_.add(leaf);
  ++leaf->awaited_by_rows;
}

}  // namespace ebbtide
