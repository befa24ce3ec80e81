#include "engine/recompute/recipe_recorder.h"

#include "base/log.h"
#include "engine/engine.h"
#include "os/checksum.h"

namespace ebbtide {
namespace {

// A checksum reads all of an input. That must not cost much more time than the operator took, nor
// bring in pages of a mapped file that it left alone.
bool is_worth_a_checksum(const Recording::Input& input, const Recording& recording,
                         const OperatorInfo& info) {
  Bytes used = input.viewed;
  if (info.sparing) used = std::min(used, recording.results.front().size);
  if (input.bytes.size > 8 * used + kMiB) return false;
  return !input.foreign || input.bytes.size <= kMiB ||
         os::absent_bytes(os::whole_pages(input.bytes)) < kMiB;
}

}  // namespace

bool RecipeRecorder::record(Operation& operation, Recording& recording, Seconds seconds) {
  if (met_another_write(operation)) return false;
  // The writes that it declared must be the only ones seen. One in place must be to bytes that can
  // be made again.
  const bool in_place = std::ranges::any_of(recording.inputs, &Recording::Input::overwritten);
  if (operation.overwritten.size() != recording.outputs + (in_place ? 1 : 0)) return false;
  const std::shared_ptr<Version> before = in_place ? operation.overwritten.front() : nullptr;
  if (in_place && !(before && before->recipe)) return false;

  const std::vector<Storage*> results = results_of(operation, recording, before.get());
  if (results.empty()) return false;
  const Inputs cost = examine_inputs(recording, operation.info, os::total_size(recording.results));
  if (cost == Inputs::kUnusable) return false;
  for (Storage* storage : results) {
    if (recording.in_graph) mark_activation(*storage);
  }

  const Prover::Verdict verdict = recording.signature != 0
                                      ? engine_.session().prover().verdict(recording.signature)
                                      : Prover::Verdict::kProved;
  if (verdict == Prover::Verdict::kFailed) return false;

  // Checksums, copies and proofs take time, which a step that drops nothing need not spend.
  const bool untried = verdict == Prover::Verdict::kUntried;
  const bool takes_time = cost != Inputs::kWatched || recording.replay->owes_copies() || untried ||
                          engine_.backend().watching_takes_time();
  if (takes_time && !engine_.session().may_drop()) return true;
  if (!make_space(recording, cost) || (in_place && !before->recipe)) return false;
  if (!recording.replay->make_copies()) return false;

  std::vector<Recipe::Input> inputs;
  for (const Recording::Input& input : recording.inputs) {
    std::optional<Recipe::Input> source =
        input.overwritten ? Recipe::Input{.version = before, .overwritten = true} : read(input);
    if (!source) return false;
    inputs.push_back(std::move(*source));
  }
  const auto recipe =
      std::make_shared<Recipe>(recipes_, std::move(recording.replay), std::move(inputs), seconds);
  if (untried && !prove(operation, recording.signature, *recipe, results)) return false;
  if (in_place && !before->recipe) return false;
  if (recording.defines != Recording::Defines::kNothing && !watch_all(*recipe, results)) {
    return false;
  }
  for (Storage* storage : results) {
    const std::shared_ptr<Version>& version = RecipeBook::version_of(*storage);
    version->recipe = recipe;
    version->defined = recording.defines == Recording::Defines::kWhatWasDefined
                           ? before->defined
                           : recording.defines == Recording::Defines::kAll;
    recipe->results.push_back(version);
  }
  return true;
}

bool RecipeRecorder::prove(Operation& operation, Hash signature, const Recipe& recipe,
                           std::span<Storage* const> results) {
  const std::shared_ptr<EngineSession> session = engine_.shared_session();
  const Seconds start = session->work_clock();
  // It takes room, so other threads must wait for it.
  engine_.ops().add(operation);
  std::optional<bool> same;
  std::exception_ptr failure;
  try {
    same = engine_.recomputer().replayer().repeats(operation, recipe, results);
  } catch (...) {
    failure = std::current_exception();
  }
  engine_.ops().remove(operation);
  session->leave_out(session->work_clock() - start);
  if (failure) std::rethrow_exception(failure);

  // The lock was released, so another thread may have changed an argument or taken an address.
  const auto is_unchanged = [](const Storage* result) {
    return result->watched() && !result->version;
  };
  if (!same || met_another_write(operation) || !std::ranges::all_of(results, is_unchanged)) {
    return false;
  }
  session->prover().note(signature, operation.info.name, *same);
  return *same && engine_.recomputes();
}

bool RecipeRecorder::watch_all(const Recipe& recipe, std::span<Storage* const> results) {
  const auto watch = [&](Storage* storage) {
    return storage == nullptr || !storage->watched() || engine_.backend().watch(*storage);
  };
  const auto holder = [](const Recipe::Input& input) { return input.version->holder; };
  return std::ranges::all_of(results, watch) && std::ranges::all_of(recipe.inputs, watch, holder);
}

Storage* RecipeRecorder::find_whole(os::Span bytes) const {
  Storage* storage = engine_.storages().find(bytes.data);
  const bool same =
      storage != nullptr && storage->bytes.data == bytes.data && storage->bytes.size == bytes.size;
  return same ? storage : nullptr;
}

// A replay would miss another thread's write to one of its arguments, or see too much of it.
bool RecipeRecorder::met_another_write(const Operation& operation) const {
  return std::ranges::any_of(operation.pinned, [&](const Pin& pin) {
    const Storage* storage = pin.allocated ? nullptr : engine_.storages().find(pin.storage);
    return storage != nullptr && (pin.met_writer || storage->writes != pin.known_writes);
  });
}

std::vector<Storage*> RecipeRecorder::results_of(Operation& operation, const Recording& recording,
                                                 const Version* overwritten) const {
  const auto target = std::ranges::find_if(recording.inputs, &Recording::Input::overwritten);
  std::vector<Storage*> results;
  for (const os::Span bytes : recording.results) {
    Storage* storage = results.emplace_back(find_whole(bytes));
    if (storage == nullptr || storage->version || !storage->watched()) return {};
    const Pin* pin = operation.pin_of(*storage);
    const bool in_place = overwritten != nullptr && bytes.data == target->bytes.data;
    const bool made =
        pin != nullptr && (results.size() <= recording.outputs ? pin->written : pin->allocated);
    if (in_place ? overwritten->size != bytes.size : !made) return {};
  }
  return results;
}

RecipeRecorder::Inputs RecipeRecorder::examine_inputs(const Recording& recording,
                                                      const OperatorInfo& info, Bytes results) {
  Inputs cost = Inputs::kWatched;
  for (const Recording::Input& input : recording.inputs) {
    Storage* storage = find_whole(input.bytes);
    if (input.foreign ? engine_.storages().find(input.bytes.data) != nullptr : storage == nullptr) {
      return Inputs::kUnusable;
    }
    if (storage != nullptr) {
      if (storage->unmovable == UnmovableReason::kCollective) return Inputs::kUnusable;
      if (input.activation) mark_activation(*storage);
      if (storage->watched()) continue;
      if (!storage->addressable) return Inputs::kUnusable;
    }
    if (!is_worth_a_checksum(input, recording, info)) return Inputs::kUnusable;
    cost = std::max(cost, input.weight ? Inputs::kChecksummed : Inputs::kCopied);
    // Until the results outweigh the input, keeping them is cheaper than a snapshot.
    if (!input.weight &&
        (storage == nullptr || (storage->unrecorded += results) <= input.bytes.size)) {
      return Inputs::kUnusable;
    }
  }
  return cost;
}

bool RecipeRecorder::make_space(const Recording& recording, Inputs inputs) {
  const auto is_new_foreign = [&](const Recording::Input& input) {
    return input.foreign && !recipes_.find_foreign(input.bytes.data);
  };
  if (std::ranges::any_of(recording.inputs, is_new_foreign)) recipes_.forget_unused_foreign();
  if (inputs == Inputs::kCopied) engine_.recomputer().discard_unneeded();
  return recipes_.make_space(engine_.session().budget().total());
}

std::optional<Recipe::Input> RecipeRecorder::read(const Recording::Input& input) {
  Storage* storage = find_whole(input.bytes);
  const bool watched = storage != nullptr && storage->watched();
  Recipe::Input source{.version = storage == nullptr        ? recipes_.version_of(input.bytes)
                                  : watched || input.weight ? RecipeBook::version_of(*storage)
                                                            : snapshot_of(*storage)};
  if (!source.version || source.version->moved()) return std::nullopt;
  // The operator may have read uninitialised bytes, which no replay would give again.
  if (!source.version->defined) source.version->recipe.reset();
  if (!watched && input.weight) source.checksum = checksum(input.bytes);
  return source;
}

std::shared_ptr<Version> RecipeRecorder::snapshot_of(Storage& storage) noexcept try {
  std::shared_ptr<Version> last = storage.snapshot.lock();
  if (last && last->present() && last->sample == checksum(storage.bytes)) return last;
  if (!engine_.evictor().make_room(storage.size() + os::page_size())) return nullptr;
  Storage& copy =
      engine_.backend().copy(nullptr, Version{.size = storage.bytes.size, .holder = &storage});
  engine_.recomputer().retain(copy);
  const std::shared_ptr<Version>& version = RecipeBook::version_of(copy);
  version->snapshot = true;
  version->sample = checksum(copy.bytes);
  storage.snapshot = version;
  return version;
} catch (const std::exception& error) {
  log_debug("no snapshot of a recipe's input: ", error.what());
  return nullptr;
}

void RecipeRecorder::mark_activation(Storage& storage) {
  if (!std::exchange(storage.activation, true)) engine_.session().trace_droppable(storage);
}

}  // namespace ebbtide
