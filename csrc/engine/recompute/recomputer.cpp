#include "engine/recompute/recomputer.h"

#include <array>

#include "base/errors.h"
#include "base/log.h"
#include "engine/engine.h"

namespace ebbtide {
namespace {

// How long a rebuild that must change shared settings waits for the program's other threads. One
// that is still in the same call by then has read them long before.
constexpr Seconds kPatienceForSettings = 1;

const OperatorInfo& reading() {
  static const OperatorInfo kReading{.name = "Reading a dropped tensor"};
  return kReading;
}

bool is_first_run(const std::shared_ptr<Recipe>& recipe) { return recipe->is_deferred(); }

}  // namespace

void Recomputer::before_write(Operation& operation, const Operand& operand) {
  if (const auto version = recipes_.find_foreign(operand.bytes.data)) {
    release_version(operation, version);
    operation.overwritten.emplace_back();
  }
  Storage* storage = engine_.storages().find(operand.bytes.data);
  if (storage == nullptr) return;
  ++storage->writes;
  Pin* pin = operation.pin_of(*storage);
  if (pin == nullptr || pin->allocated) return;
  ++pin->known_writes;
  if (std::exchange(pin->written, true)) return;
  ++storage->writers;
  const std::shared_ptr<Version> version = operation.overwritten.emplace_back(storage->version);
  if (version) release_version(operation, version);
}

// A copy is quick, but copies of every weight would outweigh the one forgotten tensor that they
// serve. So it rebuilds instead once the copies would be the larger, for as long as that gets
// anywhere: room for one dependent may be made by dropping another.
void Recomputer::release_version(Operation& operation, const std::shared_ptr<Version>& version) {
  Bytes fewest = kUnlimited;
  // One that is retained in a mapping can still be written, through another slice of that.
  while (version->holder == nullptr || !version->holder->retained ||
         version->holder->block->exposed()) {
    if (version->wanted > 0) {
      engine_.ops().wait_for_others(operation);
      continue;
    }
    std::vector<std::shared_ptr<Version>> dependents;
    Bytes dropped = 0;
    if (!version->recipe && !version->moved()) {
      for (const Storage* storage : RecipeBook::dependents(*version)) {
        dependents.push_back(storage->version);
        dropped += storage->size();
      }
    }
    if (dependents.empty()) return invalidate_version(*version);

    Bytes copies = version->size;
    for (const Storage* storage : retained_) copies += storage->size();
    if (copies >= dropped && dropped < fewest) {
      fewest = dropped;
      engine_.backend().rebuild(operation, dependents);
      continue;
    }
    const Bytes size = round_up(version->size + kKernelAlignment, os::page_size());
    engine_.backend().reserve_and_load(operation, size, {});
    engine_.await_loads(operation);
    if (version->wanted == 0 && version->present()) preserve(&operation, version);
  }
}

void Recomputer::before_exposing(Storage& storage, const Context& context,
                                 Seconds patience) noexcept {
  Operation waiting(reading());
  waiting.context = context;
  storage.activation = false;
  const Seconds deadline = now() + patience;
  while (const std::shared_ptr<Version> version = storage.version) {
    if (version->wanted > 0) {
      engine_.ops().wait_for_others(waiting);
      continue;
    }
    if (version->recipe || !RecipeBook::has_dependents(*version))
      return invalidate_version(*version);
    try {
      if (storage.oversized) {
        rebuild_dependents(*version, context);  // since a copy could never fit
        continue;
      }
      const bool fits =
          !engine_.session().watching() || engine_.evictor().make_room(storage.size());
      if (fits || !engine_.ops().wait_for_room(waiting, deadline))
        return preserve(nullptr, version);
    } catch (const std::exception& error) {
      log_debug("could not preserve a recipe's input: ", error.what());
      return invalidate_version(*version);
    }
  }
}

void Recomputer::rebuild_dependents(const Version& version, const Context& context) {
  std::vector<std::shared_ptr<Version>> dropped;
  for (Storage* storage : RecipeBook::dependents(version)) {
    storage->activation = false;
    dropped.push_back(storage->version);
  }
  for (const auto& each : dropped) rebuild_even_past_budget(each, context);
}

void Recomputer::preserve(Operation* operation, const std::shared_ptr<Version>& version) {
  Storage& copy = engine_.backend().copy(operation, *version);
  retain(copy);
  recipes_.detach(*version);
  RecipeBook::attach(copy, version);
}

void Recomputer::invalidate_version(Version& version) {
  const std::shared_ptr<Version> alive =
      version.holder != nullptr ? version.holder->version : nullptr;
  recipes_.detach(version);
  if (!version.recipe) RecipeBook::abandon(version);
}

bool Recomputer::is_needed(const Storage& storage) {
  const Version* version = storage.version.get();
  if (version == nullptr || version->dropped()) return false;
  if (version->wanted > 0 || (version->snapshot && !version->readers.empty())) return true;
  // Its chain runs soon, and the operator that made it is often a large product.
  if (storage.feeds_rows && std::ranges::any_of(version->readers, &Recipe::is_deferred))
    return true;
  return !version->recipe && RecipeBook::has_dependents(*version);
}

void Recomputer::retain(Storage& storage) {
  storage.retained = true;
  // Those that can never be loaded stay where they are.
  if (!storage.oversized && storage.unmovable != UnmovableReason::kInPlace) {
    engine_.storages().set_unmovable(storage, UnmovableReason::kNone);
  }
  retained_.push_back(&storage);
}

void Recomputer::discard(Storage& storage) {
  std::erase(retained_, &storage);
  engine_.remove(storage);
}

void Recomputer::discard_unneeded() {
  std::erase_if(retained_, [&](Storage* storage) {
    if (storage->pins > 0 || storage->awaited > 0 || is_needed(*storage)) return false;
    std::byte* data = storage->bytes.data;
    if (engine_.remove(*storage)) engine_.framework().give_back(data);
    return true;
  });
}

void Recomputer::discard_snapshots() {
  for (const Storage* storage : retained_) {
    if (storage->version) storage->version->snapshot = false;
  }
  discard_unneeded();
}

void Recomputer::discard_leaves() {
  for (Storage* storage : retained_) {
    if (!storage->feeds_rows || storage->state != State::kResident || storage->in_use()) continue;
    engine_.session().trace_free(*storage);
    storage->feeds_rows = false;
  }
  discard_unneeded();
}

void Recomputer::rebuild(Operation& asker, Versions targets) {
  const auto any_missing = [&] { return std::ranges::any_of(targets, &Version::missing); };
  const std::unique_ptr<Pause> pause = await_turn(asker, targets);
  if (!any_missing()) return;

  // A reader outside any operator takes room too, so other threads must wait for it.
  if (!asker.begun) engine_.ops().add(asker);
  // The asker's storages make way meanwhile, so a replay fits wherever the first run did.
  const LiftedPins lifted(engine_.storages(), asker);
  rebuilding_ = true;
  engine_.ops().set_settings_changed(pause != nullptr);
  const std::shared_ptr<EngineSession> session = engine_.shared_session();
  const Seconds start = session->work_clock();
  const Seconds from = session->timeline().clock();
  std::exception_ptr failure;
  Seconds first_runs = 0;
  const bool only_first_runs = std::ranges::all_of(RecipeBook::replays_for(targets), is_first_run);
  try {
    const auto shown = only_first_runs ? nullptr : session->timeline().announce(Activity::kReplay);
    while (any_missing()) first_runs += replay_all(asker, targets);
  } catch (...) {
    failure = std::current_exception();
  }
  if (!asker.begun) engine_.ops().remove(asker);
  if (!only_first_runs) {
    session->count_replay(std::max(session->work_clock() - start - first_runs, 0.0));
    session->timeline().add(Activity::kReplay, from);
  }
  rebuilding_ = false;
  engine_.ops().set_settings_changed(false);
  discard_unneeded();
  engine_.lock().notify_all();
  if (failure) std::rethrow_exception(failure);
}

// A replay under other settings than the program's runs alone, or other threads would see them.
std::unique_ptr<Pause> Recomputer::await_turn(const Operation& asker, Versions targets) {
  OpCoordinator& ops = engine_.ops();
  const auto disturbs = [](const auto& recipe) { return recipe->replay->needs_other_settings(); };
  while (std::ranges::any_of(targets, &Version::missing)) {
    for (const auto& target : targets) target->throw_if_failed();
    if (rebuilding_) {
      ops.wait_for_others(asker);
      continue;
    }
    if (asker.context.worker_thread ||
        std::ranges::none_of(RecipeBook::replays_for(targets), disturbs)) {
      break;
    }
    std::unique_ptr<Pause> pause = ops.pause_program(kPatienceForSettings);
    engine_.lock().wait_until([&] { return rebuilding_ || !ops.runs_on_other_thread(); },
                              kPatienceForSettings);
    if (!rebuilding_) return pause;
  }
  return nullptr;
}

Seconds Recomputer::replay_all(Operation& asker, Versions targets) {
  const RecipeBook::Recipes order = RecipeBook::replays_for(targets);
  if (order.empty()) throw cannot_rebuild("there was no memory left to preserve its inputs");
  Wanted until_the_end;
  for (const auto& target : targets) until_the_end.add(target);
  std::vector<Wanted> inputs(order.size());
  for (std::size_t i = 0; i < order.size(); ++i) {
    for (const Recipe::Input& input : order[i]->inputs) inputs[i].add(input.version);
  }

  Seconds first_runs = 0;
  for (std::size_t i = 0; i < order.size(); ++i) {
    const Recipe& recipe = *order[i];
    // Another thread may have freed a target, and with it the need for an input.
    const auto present = [](const Recipe::Input& input) { return input.version->present(); };
    if (!std::ranges::all_of(recipe.inputs, present)) break;
    const bool in_place = std::ranges::any_of(recipe.inputs, &Recipe::Input::overwritten);
    try {
      first_runs += replayer_.replay(asker, recipe, /*tentative=*/!in_place);
    } catch (const BudgetError&) {
      if (in_place || !std::ranges::all_of(recipe.inputs, present)) throw;
      if (!engine_.backend().compact()) throw;
      first_runs += replayer_.replay(asker, recipe, /*tentative=*/false);
    }
    inputs[i].clear();
    discard_unneeded();
  }
  return first_runs;
}

void Recomputer::rebuild_for_reader(const std::shared_ptr<Version>& version,
                                    const Context& context) {
  if (!version || !version->dropped()) return;
  if (!version->holder->deferred) return rebuild_even_past_budget(version, context);
  const std::array targets{version};
  Operation asker(reading());
  asker.context = context;
  asker.bound = engine_.session().watching();
  engine_.backend().rebuild(asker, targets);
}

void Recomputer::rebuild_even_past_budget(const std::shared_ptr<Version>& version,
                                          const Context& context) {
  if (!version || !version->missing()) return;
  const std::array targets{version};  // the caller's may be its storage's, which may lose it
  Operation asker(reading());
  asker.context = context;
  asker.bound = engine_.session().watching();
  try {
    return engine_.backend().rebuild(asker, targets);
  } catch (const BudgetError& error) {
    log_debug("rebuilding past the budget: ", error.what());
  } catch (const SpillError& error) {
    log_debug("rebuilding past the budget: ", error.what());
  }
  asker.bound = false;
  engine_.backend().rebuild(asker, targets);
}

void Recomputer::rebuild_within(Bytes room) {
  std::vector<std::shared_ptr<Version>> dropped;
  for (const Storage& storage : engine_.storages().all()) {
    if (storage.state != State::kDropped || storage.size() > room) continue;
    room -= storage.size();
    dropped.push_back(storage.version);
  }
  static const OperatorInfo kClosing{.name = "Closing the session"};
  Operation closing(kClosing);
  try {
    engine_.backend().rebuild(closing, dropped);
  } catch (const std::exception& error) {
    log_debug("left dropped until it is used: ", error.what());
  }
}

void Recomputer::rebuild_and_forget_all(const Context& context) {
  std::vector<std::shared_ptr<Version>> dropped;
  for (Storage& storage : engine_.storages().all()) {
    storage.activation = false;
    if (storage.state == State::kDropped) dropped.push_back(storage.version);
  }
  for (const auto& version : dropped) rebuild_even_past_budget(version, context);
  for (Storage& storage : engine_.storages().all()) {
    if (storage.version && storage.version->durable()) storage.version->recipe.reset();
  }
}

void Recomputer::check_invariants() const {
  std::size_t retained = 0;
  for (const Storage& storage : engine_.storages().all()) {
    require(!storage.version || storage.version->holder == &storage,
            "a storage and its version point to each other");
    // A replay in place has its input's bytes to itself for a while, but that input has a recipe.
    require(storage.state != State::kDropped ||
                (storage.version && !RecipeBook::replays_for({&storage.version, 1}).empty()),
            "every dropped storage can be rebuilt");
    require(storage.retained == (std::ranges::count(retained_, &storage) == 1),
            "just the retained storages are listed as such, each once");
    retained += storage.retained ? 1 : 0;
  }
  require(retained == retained_.size(), "no storage that has died is listed as retained");
}

}  // namespace ebbtide
