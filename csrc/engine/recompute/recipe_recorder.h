#pragma once

#include "engine/recompute/recomputer.h"

namespace ebbtide {

// Turns an operator that has just run into a recipe, so that its results can be dropped.
//
// A recipe reads nothing that the program could change unseen: it reads a snapshot, or there is no
// recipe. Weights are the exception, since any that is older than the session or was saved has an
// address that someone knew once. They are checksummed.
//
// The first call of each kind is run again at once, and gets a recipe only if the bits agree.
//
// Not thread-safe: the engine's lock covers it, and is released during such a proof.
class RecipeRecorder {
 public:
  RecipeRecorder(Engine& engine, RecipeBook& recipes) : engine_(engine), recipes_(recipes) {}

  // Returns whether the operator can be replayed. `seconds` is how long it took.
  bool record(Operation& operation, Recording& recording, Seconds seconds);

 private:
  // What it costs to make sure of the inputs.
  enum class Inputs { kWatched, kChecksummed, kCopied, kUnusable };

  Storage* find_whole(os::Span bytes) const;
  bool met_another_write(const Operation& operation) const;
  // Empty unless each is a new storage, or the input whose version was `overwritten`.
  std::vector<Storage*> results_of(Operation& operation, const Recording& recording,
                                   const Version* overwritten) const;
  Inputs examine_inputs(const Recording& recording, const OperatorInfo& info, Bytes results);
  bool watch_all(const Recipe& recipe, std::span<Storage* const> results);
  bool prove(Operation& operation, Hash signature, const Recipe& recipe,
             std::span<Storage* const> results);
  bool make_space(const Recording& recording, Inputs inputs);
  std::optional<Recipe::Input> read(const Recording::Input& input);
  // Null if there is no room for it.
  std::shared_ptr<Version> snapshot_of(Storage& storage) noexcept;
  void mark_activation(Storage& storage);

  Engine& engine_;
  RecipeBook& recipes_;
};

}  // namespace ebbtide
