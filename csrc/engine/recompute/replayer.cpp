#include "engine/recompute/replayer.h"

#include "base/errors.h"
#include "base/log.h"
#include "engine/engine.h"
#include "os/checksum.h"

namespace ebbtide {

namespace {

// With nowhere to swap to, a budget that grows for a proof saves more than the proof takes.
bool needs_proofs(Engine& engine) {
  const EngineSession& session = engine.session();
  return session.budget().can_grow() &&
         session.tier().capacity().space <
             engine.storages().swapped() + engine.storages().resident();
}

}  // namespace

std::runtime_error cannot_rebuild(const std::string& cause) {
  return std::runtime_error("ebbtide: a tensor that was dropped cannot be recomputed: " + cause +
                            ". Discard this step's graph, and use recompute=False or "
                            "--no-recompute if it happens again.");
}

template <typename Work>
void Replayer::as_replay(const Operation& asker, const Recipe& recipe, bool repeated, Work work) {
  Operation operation(recipe.replay->info());
  operation.context = asker.context;
  operation.bound = asker.bound;
  operation.begun = operation.replay = true;
  operation.recomputes = repeated;

  std::exception_ptr failure;
  try {
    work(operation);
  } catch (...) {
    failure = std::current_exception();
  }
  engine_.backend().finish(operation);
  for_each_pinned(engine_.storages(), operation, [&](Storage& storage) { engine_.unpin(storage); });
  if (failure) std::rethrow_exception(failure);
}

Seconds Replayer::replay(Operation& asker, const Recipe& recipe, bool tentative) {
  const bool first_run = recipe.is_deferred();
  const std::shared_ptr<EngineSession> session = engine_.shared_session();
  const Seconds start = session->work_clock();
  as_replay(asker, recipe, !first_run, [&](Operation& operation) {
    operation.tentative = tentative;
    if (recipe.replay->rows() == nullptr) {
      return hand_over(operation, recipe, run_whole(operation, recipe, nullptr));
    }
    run_chain(operation, recipe);
    if (first_run) asker.timing = operation.timing;
  });
  return first_run ? session->work_clock() - start : 0;
}

Replayer::Results Replayer::run_whole(Operation& operation, const Recipe& recipe,
                                      Storage* stand_in) {
  Backend& backend = engine_.backend();
  const auto holder_of = [&](const Recipe::Input& input) {
    return input.overwritten && stand_in != nullptr ? stand_in : input.version->holder;
  };
  for (const Recipe::Input& input : recipe.inputs) {
    if (Storage* holder = holder_of(input)) pin_argument(operation, *holder);
  }
  backend.reserve_and_load(operation, 0, {});
  engine_.ops().wait_for_transfers(operation);
  engine_.await_loads(operation);
  for (const Recipe::Input& input : recipe.inputs) {
    // Another thread's chain may be reading it.
    if (input.overwritten && stand_in == nullptr && input.version->awaited_by_rows > 0) {
      stand_in = &copy_of(operation, *input.version->holder);
    }
  }

  std::vector<os::Span> inputs;
  for (const Recipe::Input& input : recipe.inputs) {
    Storage* holder = holder_of(input);
    const os::Span bytes =
        inputs.emplace_back(holder != nullptr ? holder->bytes : input.version->foreign);
    if (holder != nullptr) backend.prepare(*holder, operation, false);
    if (input.version->moved() || (input.checksum && checksum(bytes) != *input.checksum)) {
      throw cannot_rebuild("a weight of " + operation.info.name +
                           " was changed through its address after the forward pass used it");
    }
  }
  for (const Recipe::Input& input : recipe.inputs) {
    if (!input.overwritten) continue;
    backend.prepare(*holder_of(input), operation, true);
    if (stand_in == nullptr) recipes_.detach(*input.version);
  }
  return call(operation, recipe, inputs, nullptr);
}

Storage& Replayer::copy_of(Operation& operation, Storage& storage) {
  engine_.backend().reserve_and_load(operation, storage.size(), {});
  Storage& copy =
      engine_.backend().copy(&operation, {.size = storage.bytes.size, .holder = &storage});
  engine_.recomputer().retain(copy);
  pin_argument(operation, copy);
  return copy;
}

void Replayer::run_chain(Operation& operation, const Recipe& recipe) {
  const LeafLoader::Layout layout = engine_.leaves().lay_out(recipe, /*own_holds=*/1);
  const std::shared_ptr<Version>& leaf = layout.overwritten;
  // What is dropped to make room must not need the bytes that are about to go.
  Wanted spared;
  if (leaf) {
    for (const auto& version : RecipeBook::durable_descendants(*leaf)) spared.add(version);
  }
  engine_.leaves().load(operation, layout);
  if (!leaf) return hand_over(operation, recipe, call(operation, recipe, {}, nullptr));

  const os::Span bytes = leaf->bytes();
  engine_.backend().prepare(*leaf->holder, operation, /*writes=*/true);
  std::exception_ptr failure;
  try {
    hand_over(operation, recipe, call(operation, recipe, {&bytes, 1}, leaf.get()));
  } catch (...) {
    failure = std::current_exception();
  }
  if (operation.overwrites_leaf) engine_.recomputer().invalidate_version(*leaf);
  if (failure) std::rethrow_exception(failure);
}

Replayer::Results Replayer::call(Operation& operation, const Recipe& recipe,
                                 std::span<const os::Span> inputs, Version* overwritten) {
  Results results;
  const auto keep = [&](std::span<const os::Span> made) {
    const std::lock_guard held(engine_.lock());
    if (overwritten != nullptr) recipes_.detach(*overwritten);
    for (const os::Span bytes : made) {
      Storage* storage = engine_.storages().find(bytes.data);
      if (storage == nullptr || storage->bytes.size != bytes.size || storage->version) break;
      if (!storage->retained) engine_.recomputer().retain(*storage);
      results.push_back(storage);
    }
  };
  engine_.lock().unlocked([&] { recipe.replay->run(inputs, operation, keep); });
  return results;
}

void Replayer::hand_over(Operation& replay, const Recipe& recipe, const Results& results) {
  for (std::size_t i = 0; i < recipe.results.size(); ++i) {
    const std::shared_ptr<Version> version = recipe.results[i].lock();
    if (!version || version->present()) continue;
    const bool same =
        results.size() == recipe.results.size() && results[i]->bytes.size == version->size &&
        (!version->dropped() || engine_.backend().refill(replay, *version->holder, *results[i]));
    if (!same) {
      engine_.session().prover().note_unproved(replay.info.name);
      throw cannot_rebuild(replay.info.name + " gave another result than in the forward pass");
    }
    if (!version->dropped()) {
      RecipeBook::attach(*results[i], version);
      continue;
    }
    Storage& rebuilt = *version->holder;
    if (rebuilt.deferred) engine_.session().note_made_whole(rebuilt);
    engine_.storages().note_rebuilt(rebuilt);
    engine_.recomputer().discard(*results[i]);
    engine_.lock().notify_all();
  }
}

// What an operator in place has read is gone, so it runs twice on copies of what it wrote.
std::optional<bool> Replayer::repeats(const Operation& first, const Recipe& recipe,
                                      std::span<Storage* const> results) {
  Bytes again = 0;
  for (const Storage* result : results) again += result->size();
  if (first.need() + again > engine_.session().room() && !needs_proofs(engine_))
    return std::nullopt;

  Wanted inputs;
  for (const Recipe::Input& input : recipe.inputs) inputs.add(input.version);
  // The input that it changes is its last result.
  const bool in_place = std::ranges::any_of(recipe.inputs, &Recipe::Input::overwritten);
  Storage* const changed = in_place ? results.back() : nullptr;
  std::optional<bool> same;
  try {
    Hash expected = 0;
    if (in_place) {
      expected = digest_of_run(first, recipe, changed);
    } else {
      as_replay(first, recipe, false, [&](Operation& own) { expected = digest_of(own, results); });
    }
    same = digest_of_run(first, recipe, changed) == expected;
  } catch (const BudgetError& error) {
    log_debug("no room for a proof: ", error.what());
  } catch (const SpillError& error) {
    log_debug("no room for a proof: ", error.what());
  }
  inputs.clear();
  engine_.recomputer().discard_unneeded();
  return same;
}

Hash Replayer::digest_of_run(const Operation& first, const Recipe& recipe, Storage* changed) {
  Hash digest = 0;
  as_replay(first, recipe, false, [&](Operation& operation) {
    operation.proves = true;
    operation.tentative = !needs_proofs(engine_);
    Storage* stand_in = changed != nullptr ? &copy_of(operation, *changed) : nullptr;
    digest = digest_of(operation, run_whole(operation, recipe, stand_in));
  });
  engine_.recomputer().discard_unneeded();
  return digest;
}

Hash Replayer::digest_of(Operation& operation, std::span<Storage* const> storages) {
  Backend& backend = engine_.backend();
  Hash digest = 0;
  for (const Storage* storage : storages) {
    digest =
        mix(digest, backend.digest(operation, {backend.address_of(*storage), storage->bytes.size}));
  }
  return digest;
}

}  // namespace ebbtide
