#pragma once

#include "engine/program.h"
#include "engine/recompute/replayer.h"
#include "engine/recompute/wanted.h"

namespace ebbtide {

class Engine;

// Rebuilds dropped storages, and keeps what their recipes read until then. One rebuild runs at a
// time. Not thread-safe: the engine's lock covers it, and is released while a replay runs.
class Recomputer {
 public:
  Recomputer(Engine& engine, RecipeBook& recipes, std::vector<Storage*>& retained)
      : engine_(engine), recipes_(recipes), retained_(retained), replayer_(engine, recipes) {}

  // Keeping inputs.

  // An operator is about to change the operand. Bytes that a dropped storage needs are saved first.
  void before_write(Operation& operation, const Operand& operand);
  // The same for a storage that is not dropped, and that may change unseen from now on. It waits
  // up to `patience` for room that other threads hold, and then copies past the budget.
  void before_exposing(Storage& storage, const Context& context, Seconds patience) noexcept;
  // The version's bytes are gone. Unless it has a recipe, the recipes that read it are forgotten.
  void invalidate_version(Version& version);

  // Whether a rebuild would miss the storage.
  static bool is_needed(const Storage& storage);
  // Keeps a storage whose tensor has died, until `discard_unneeded` finds that no rebuild needs it.
  void retain(Storage& storage);
  void discard(Storage& storage);
  void discard_unneeded();
  // Frees the snapshots that no dropped storage needs, with the recipes that read them.
  void discard_snapshots();
  // Frees the resident leaves of chains whose tensors have died, if they can be recomputed.
  void discard_leaves();

  // Rebuilding. All but the first go through Backend::rebuild.

  // On the calling thread.
  void rebuild(Operation& asker, Versions targets);
  // For code outside any operator. A tensor that the program can reach outranks the budget.
  void rebuild_even_past_budget(const std::shared_ptr<Version>& version, const Context& context);
  // The same for code that can be given an error. A deferred storage may be larger than the whole
  // budget, so that is refused.
  void rebuild_for_reader(const std::shared_ptr<Version>& version, const Context& context);
  // Rebuilds the dropped storages that fit in `room`, as far as it can.
  void rebuild_within(Bytes room);
  // Rebuilds every dropped storage, and forgets the recipes.
  void rebuild_and_forget_all(const Context& context);

  Replayer& replayer() { return replayer_; }
  void check_invariants() const;

 private:
  void release_version(Operation& operation, const std::shared_ptr<Version>& version);
  void rebuild_dependents(const Version& version, const Context& context);
  void preserve(Operation* operation, const std::shared_ptr<Version>& version);

  std::unique_ptr<Pause> await_turn(const Operation& asker, Versions targets);
  // Returns the part of its time that went on deferred storages' first runs.
  Seconds replay_all(Operation& asker, Versions targets);

  Engine& engine_;
  RecipeBook& recipes_;
  std::vector<Storage*>& retained_;
  Replayer replayer_;
  bool rebuilding_ = false;
};

}  // namespace ebbtide
