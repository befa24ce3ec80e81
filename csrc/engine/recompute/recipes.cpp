#include "engine/recompute/recipes.h"

#include <algorithm>
#include <utility>

namespace ebbtide {
namespace {

constexpr Bytes kRecipeOverhead = 640;
constexpr Bytes kLeastForRecipes = 4 * kMiB;
constexpr Bytes kMostForRecipes = 64 * kMiB;
constexpr std::size_t kMostSearched = 96;

// Adds the recipes behind those in `found`, as far as their inputs are not `enough`. Returns false
// if an input has none.
template <typename Enough>
bool add_ancestors(std::vector<Recipe*>& found, Enough enough, std::size_t most = SIZE_MAX) {
  std::unordered_set<Recipe*> seen;
  std::erase_if(found, [&](Recipe* recipe) { return !seen.insert(recipe).second; });
  for (std::size_t next = 0; next < found.size() && found.size() < most; ++next) {
    for (const Recipe::Input& input : found[next]->inputs) {
      if (enough(*input.version)) continue;
      Recipe* maker = input.version->recipe.get();
      if (maker == nullptr) return false;
      if (seen.insert(maker).second) found.push_back(maker);
    }
  }
  return true;
}

// Visits the versions that were made from `version`, up to those that are durable, for as long as
// `visit` returns true.
template <typename Visit>
void for_each_descendant(const Version& version, std::size_t most, Visit visit) {
  std::unordered_set<const Recipe*> seen;
  std::vector<const Version*> open{&version};
  while (!open.empty() && seen.size() < most) {
    const Version* next = open.back();
    open.pop_back();
    for (const Recipe* reader : next->readers) {
      if (!seen.insert(reader).second) continue;
      for (const auto& weak : reader->results) {
        const std::shared_ptr<Version> result = weak.lock();
        if (!result || result->durable() || result->recipe.get() != reader) continue;
        if (!visit(*result)) return;
        open.push_back(result.get());
      }
    }
  }
}

}  // namespace

Replay::Foreign Version::whereabouts() const {
  if (readers.empty()) return {.bytes = foreign};
  const Recipe& reader = **readers.begin();
  const auto input = std::ranges::find(
      reader.inputs, this, [](const Recipe::Input& read) { return read.version.get(); });
  return reader.replay->foreign_input(input - reader.inputs.begin());
}

Recipe::Recipe(RecipeBook& owner, std::unique_ptr<Replay> call, std::vector<Input> reads,
               Seconds took)
    : book(owner),
      serial(++owner.last_serial_),
      replay(std::move(call)),
      seconds(took),
      inputs(std::move(reads)) {
  for (const Input& input : inputs) input.version->readers.insert(this);
  book.all_[serial] = this;
  book.footprint_ += replay->footprint() + kRecipeOverhead;
}

Recipe::~Recipe() {
  book.all_.erase(serial);
  book.footprint_ -= replay->footprint() + kRecipeOverhead;
  for (Input& input : inputs) {
    Version& version = *input.version;
    version.readers.erase(this);
    if (version.readers.empty()) book.foreign_.erase(version.foreign.data);
    book.dying_.push_back(std::move(input.version));
  }
  // A chain may be longer than the stack is deep.
  if (std::exchange(book.destroying_, true)) return;
  while (!book.dying_.empty()) {
    const std::shared_ptr<Version> last = std::move(book.dying_.back());
    book.dying_.pop_back();
  }
  book.destroying_ = false;
}

bool Recipe::is_deferred() const {
  const std::shared_ptr<Version> result = results.empty() ? nullptr : results.front().lock();
  return result && result->holder != nullptr && result->holder->deferred;
}

const std::shared_ptr<Version>& RecipeBook::version_of(Storage& storage) {
  if (!storage.version) {
    attach(storage, std::make_shared<Version>(Version{.size = storage.bytes.size}));
  }
  return storage.version;
}

std::shared_ptr<Version> RecipeBook::version_of(os::Span foreign) {
  std::shared_ptr<Version> version = find_foreign(foreign.data);
  if (version) return version->size == foreign.size ? version : nullptr;
  version = std::make_shared<Version>(Version{.size = foreign.size, .foreign = foreign});
  foreign_[foreign.data] = version;
  return version;
}

std::shared_ptr<Version> RecipeBook::find_foreign(const std::byte* data) const {
  const auto entry = foreign_.find(data);
  return entry == foreign_.end() ? nullptr : entry->second.lock();
}

void RecipeBook::forget_unused_foreign() {
  std::vector<std::shared_ptr<Version>> unused;
  for (const auto& [data, weak] : foreign_) {
    const std::shared_ptr<Version> version = weak.lock();
    if (!version || version->readers.empty() || version->wanted > 0) continue;
    if (version->whereabouts().references > version->readers.size()) continue;
    if (!has_dependents(*version)) unused.push_back(version);
  }
  for (const auto& version : unused) {
    detach(*version);
    abandon(*version);
  }
}

void RecipeBook::clear_wanted() {
  for (const auto& [serial, recipe] : all_) {
    for (const Recipe::Input& input : recipe->inputs) {
      input.version->wanted = input.version->awaited_by_rows = 0;
    }
    for (const auto& weak : recipe->results) {
      if (const auto result = weak.lock()) result->wanted = 0;
    }
  }
}

bool RecipeBook::make_space(Bytes budget) {
  const Bytes most =
      std::clamp(budget / 64, std::min(kLeastForRecipes, budget / 16), kMostForRecipes);
  if (footprint_ < most) return true;
  // After a trim that found too little, the next waits, so that recording stays linear.
  if (++last_serial_ < next_trim_) return false;
  std::vector<Recipe*> needed;
  for (const auto& [serial, recipe] : all_) {
    for (const auto& weak : recipe->results) {
      if (const auto result = weak.lock(); result && result->dropped()) needed.push_back(recipe);
    }
  }
  add_ancestors(needed, [](const Version& version) { return version.durable(); });
  const std::unordered_set<Recipe*> spared(needed.begin(), needed.end());
  for (auto next = all_.begin(); next != all_.end() && footprint_ > most / 4 * 3;) {
    const auto [serial, recipe] = *next;
    if (!spared.contains(recipe)) forget({recipe->shared_from_this()});
    next = all_.upper_bound(serial);
  }
  next_trim_ = last_serial_ + all_.size() / 8;
  return footprint_ < most;
}

void RecipeBook::attach(Storage& storage, std::shared_ptr<Version> version) {
  version->holder = &storage;
  storage.version = std::move(version);
}

void RecipeBook::detach(Version& version) {
  foreign_.erase(std::exchange(version.foreign, {}).data);
  if (Storage* holder = std::exchange(version.holder, nullptr)) holder->version.reset();
}

void RecipeBook::abandon(Version& version) {
  Recipes readers;
  for (Recipe* reader : version.readers) readers.push_back(reader->shared_from_this());
  forget(std::move(readers));
}

void RecipeBook::forget(Recipes recipes) {
  while (!recipes.empty()) {
    const std::shared_ptr<Recipe> recipe = std::move(recipes.back());
    recipes.pop_back();
    for (const auto& weak : recipe->results) {
      const std::shared_ptr<Version> result = weak.lock();
      if (!result || !result->recipe) continue;
      const bool durable = result->durable();
      result->recipe.reset();
      if (durable) continue;
      for (Recipe* reader : result->readers) recipes.push_back(reader->shared_from_this());
    }
  }
}

std::vector<Storage*> RecipeBook::dependents(const Version& version) {
  std::vector<Storage*> found;
  for_each_descendant(version, SIZE_MAX, [&](const Version& made) {
    if (made.dropped()) found.push_back(made.holder);
    return true;
  });
  return found;
}

bool RecipeBook::has_dependents(const Version& version) {
  bool found = false;
  for_each_descendant(version, SIZE_MAX, [&](const Version& made) {
    found = made.dropped();
    return !found;
  });
  return found;
}

std::vector<std::shared_ptr<Version>> RecipeBook::durable_descendants(const Version& version) {
  std::vector<std::shared_ptr<Version>> found;
  const auto add_results_of_readers = [&](const Version& input) {
    for (const Recipe* reader : input.readers) {
      for (const auto& weak : reader->results) {
        if (auto result = weak.lock(); result && result->durable())
          found.push_back(std::move(result));
      }
    }
    return true;
  };
  add_results_of_readers(version);
  for_each_descendant(version, SIZE_MAX, add_results_of_readers);
  return found;
}

RecipeBook::Recipes RecipeBook::replays_for(Versions targets) {
  std::vector<Recipe*> found;
  for (const auto& target : targets) {
    if (!target->missing()) continue;
    if (!target->recipe) return {};
    found.push_back(target->recipe.get());
  }
  if (!add_ancestors(found, [](const Version& version) { return version.present(); })) return {};
  std::ranges::sort(found, {}, &Recipe::serial);
  Recipes order;
  for (Recipe* recipe : found) order.push_back(recipe->shared_from_this());
  return order;
}

// Dynamic Tensor Rematerialization's evicted neighbourhood. It grows with the run of dropped
// storages on either side, and so leaves checkpoints standing.
Seconds RecipeBook::drop_cost(const Version& version) {
  std::vector<Recipe*> found{version.recipe.get()};
  add_ancestors(
      found, [](const Version& input) { return input.durable(); }, kMostSearched);
  Seconds seconds = 0;
  for (const Recipe* recipe : found) seconds += recipe->seconds;
  for_each_descendant(version, kMostSearched, [&](const Version& made) {
    seconds += made.recipe->seconds;
    return true;
  });
  return seconds;
}

}  // namespace ebbtide
