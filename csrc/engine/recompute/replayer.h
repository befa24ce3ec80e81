#pragma once

#include "engine/recompute/recipes.h"

namespace ebbtide {

class Engine;

std::runtime_error cannot_rebuild(const std::string& cause);

// Runs one recipe, whose inputs are present and wanted. Not thread-safe: the engine's lock covers
// it, and is released while the operator runs.
class Replayer {
 public:
  Replayer(Engine& engine, RecipeBook& recipes) : engine_(engine), recipes_(recipes) {}

  // Each result goes to its dropped storage, or else stays as a temporary for the next replays.
  // Returns the time that it took if that was a deferred storage's first run, and so no replay.
  Seconds replay(Operation& asker, const Recipe& recipe, bool tentative);

  // Runs an operator again that has just given `results`, which `first` still pins. Returns whether
  // the bits are the same, or nothing if there is no room to find out.
  std::optional<bool> repeats(const Operation& first, const Recipe& recipe,
                              std::span<Storage* const> results);

 private:
  using Results = std::vector<Storage*>;

  // Calls `work` with an operation that stands in for the asker's, and then unpins its storages.
  template <typename Work>
  void as_replay(const Operation& asker, const Recipe& recipe, bool repeated, Work work);
  // `stand_in` takes the place of the input that the operator changes.
  Results run_whole(Operation& operation, const Recipe& recipe, Storage* stand_in);
  Storage& copy_of(Operation& operation, Storage& storage);
  void run_chain(Operation& operation, const Recipe& recipe);
  Results call(Operation& operation, const Recipe& recipe, std::span<const os::Span> inputs,
               Version* overwritten);
  void hand_over(Operation& replay, const Recipe& recipe, const Results& results);
  Hash digest_of(Operation& operation, std::span<Storage* const> storages);
  Hash digest_of_run(const Operation& first, const Recipe& recipe, Storage* changed);

  Engine& engine_;
  RecipeBook& recipes_;
};

}  // namespace ebbtide
