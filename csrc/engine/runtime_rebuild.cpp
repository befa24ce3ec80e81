// Rebuilding dropped storages, on the thread that needs them.
#include "engine/engine.h"
#include "os/checksum.h"

namespace ebbtide {
namespace {

// How long a rebuild that must change shared settings waits for the program's other threads. One
// that is still in the same call by then has read them long before.
constexpr Seconds kPatienceForSettings = 1;

std::runtime_error cannot_rebuild(const std::string& cause) {
  return std::runtime_error("ebbtide: a tensor that was dropped cannot be recomputed: " + cause +
                            ". Discard this step's graph, and use recompute=False or "
                            "--no-recompute if it happens again.");
}

// Keeps versions from being dropped, changed or discarded.
class Wanted {
 public:
  Wanted() = default;
  Wanted(const Wanted&) = delete;
  Wanted& operator=(const Wanted&) = delete;
  ~Wanted() { clear(); }

  void add(const std::shared_ptr<Version>& version) { ++versions_.emplace_back(version)->wanted; }
  void clear() {
    for (const auto& version : std::exchange(versions_, {})) --version->wanted;
  }

 private:
  std::vector<std::shared_ptr<Version>> versions_;
};

}  // namespace

// A replay under other settings than the program's runs alone, or other threads would see them.
std::unique_ptr<Pause> Runtime::await_turn_to_rebuild(Lock& lock, Operation& asker,
                                                      Versions targets) {
  const auto disturbs = [](const auto& recipe) { return recipe->replay->needs_other_settings(); };
  while (std::ranges::any_of(targets, &Version::dropped)) {
    for (const auto& target : targets) {
      if (target->failure) std::rethrow_exception(std::exchange(target->failure, nullptr));
    }
    if (delegate_rebuild(asker, targets) || rebuilding_) {
      wait_for_others(lock, asker);
      continue;
    }
    if (asker.context.worker_thread ||
        std::ranges::none_of(RecipeBook::replays_for(targets), disturbs)) {
      break;
    }
    std::unique_ptr<Pause> pause = pause_program(lock, kPatienceForSettings);
    operation_ended_.wait_for(lock, std::chrono::duration<Seconds>(kPatienceForSettings),
                              [&] { return rebuilding_ || running_ <= (asker.begun ? 1 : 0); });
    if (!rebuilding_) return pause;
  }
  return nullptr;
}

void Runtime::rebuild(Lock& lock, Operation& asker, Versions targets) {
  while (true) {
    try {
      return rebuild_once(lock, asker, targets);
    } catch (const BudgetError&) {
      if (!evict_for_replay(lock, asker)) throw;
    }
  }
}

void Runtime::rebuild_once(Lock& lock, Operation& asker, Versions targets) {
  const auto any_dropped = [&] { return std::ranges::any_of(targets, &Version::dropped); };
  const std::unique_ptr<Pause> pause = await_turn_to_rebuild(lock, asker, targets);
  if (!any_dropped()) return;

  // The asker's storages make way meanwhile, so a replay fits wherever the first run did.
  const LiftedPins lifted(*this, asker);
  rebuilding_ = true;
  settings_changed_ = pause != nullptr;
  const Seconds start = session_ ? session_->work_clock() : 0;
  const std::shared_ptr<EngineSession> session = session_;
  const Seconds from = session ? session->timeline().clock() : 0;
  std::exception_ptr failure;
  try {
    const auto shown = session ? session->timeline().announce(Activity::kReplay) : nullptr;
    while (any_dropped()) replay_all(lock, asker, targets);
  } catch (...) {
    failure = std::current_exception();
  }
  if (session) {
    session->count_replay(std::max(session->work_clock() - start, 0.0));
    session->timeline().add(Activity::kReplay, from);
  }
  rebuilding_ = settings_changed_ = false;
  discard_unneeded();
  operation_ended_.notify_all();
  if (failure) std::rethrow_exception(failure);
}

void Runtime::replay_all(Lock& lock, const Operation& asker,
                         std::span<const std::shared_ptr<Version>> targets) {
  const RecipeBook::Recipes order = RecipeBook::replays_for(targets);
  if (order.empty()) throw cannot_rebuild("there was no memory left to preserve its inputs");
  Wanted until_the_end;
  for (const auto& target : targets) until_the_end.add(target);
  std::vector<Wanted> inputs(order.size());
  for (std::size_t i = 0; i < order.size(); ++i) {
    for (const Recipe::Input& input : order[i]->inputs) inputs[i].add(input.version);
  }
  for (std::size_t i = 0; i < order.size(); ++i) {
    // Another thread may have freed a target, and with it the need for an input.
    const auto present = [](const Recipe::Input& input) { return input.version->present(); };
    if (!std::ranges::all_of(order[i]->inputs, present)) return;
    try {
      replay_for(lock, asker, *order[i]);
    } catch (const BudgetError&) {
      const bool in_place = std::ranges::any_of(order[i]->inputs, &Recipe::Input::overwritten);
      if (in_place || !std::ranges::all_of(order[i]->inputs, present) || !compact()) throw;
      replay_for(lock, asker, *order[i]);
    }
    inputs[i].clear();
    discard_unneeded();
  }
}

void Runtime::replay_for(Lock& lock, const Operation& asker, const Recipe& recipe) {
  Operation operation(recipe.replay->info());
  operation.context = asker.context;
  operation.bound = asker.bound;
  operation.begun = operation.replay = true;
  std::exception_ptr failure;
  try {
    replay(lock, operation, recipe);
  } catch (...) {
    failure = std::current_exception();
  }
  if (!lock) lock.lock();
  before_end(operation);
  for_each_pinned(operation, [&](Storage& storage) {
    storage.unpin();
    storage.last_use = storages_.clock();
  });
  if (failure) std::rethrow_exception(failure);
}

void Runtime::replay(Lock& lock, Operation& operation, const Recipe& recipe) {
  const std::string& name = operation.info.name;
  for (const Recipe::Input& input : recipe.inputs) {
    if (input.version->holder != nullptr) pin(operation, *input.version->holder);
  }
  reserve_and_load(lock, operation, 0);
  wait_for_transfers(lock, operation);
  await_loads(operation);
  std::vector<os::Span> inputs;
  for (const auto& [version, sum, overwritten] : recipe.inputs) {
    inputs.push_back(version->bytes());
    if (version->holder != nullptr) version->holder->block->prepare_read();
    if (version->moved() || (sum && checksum(version->bytes()) != *sum)) {
      throw cannot_rebuild("a weight of " + name +
                           " was changed through its address after the forward pass used it");
    }
  }
  for (const Recipe::Input& input : recipe.inputs) {
    if (!input.overwritten) continue;
    input.version->holder->block->prepare_write();
    recipes_.detach(*input.version);
  }

  std::vector<Storage*> results;
  lock.unlock();
  recipe.replay->run(inputs, operation, [&](std::span<const os::Span> made) {
    const Lock again(mutex_);
    for (const os::Span bytes : made) {
      Storage* storage = storages_.find(bytes.data);
      if (storage == nullptr || storage->bytes.size != bytes.size || storage->version) break;
      if (!storage->retained) retain(*storage);
      results.push_back(storage);
    }
  });
  lock.lock();
  for (std::size_t i = 0; i < recipe.results.size(); ++i) {
    const std::shared_ptr<Version> version = recipe.results[i].lock();
    if (!version || version->present()) continue;
    const bool same =
        results.size() == recipe.results.size() && results[i]->bytes.size == version->size &&
        (!version->dropped() || matches_original(operation, *version->holder, *results[i]));
    if (!same) throw cannot_rebuild(name + " gave another result than in the forward pass");
    if (version->dropped()) {
      refill(*version->holder, *results[i]);
    } else {
      RecipeBook::attach(*results[i], version);
    }
  }
}

void Runtime::sample_original(Storage& storage) {
  storage.version->sample = sampled_checksum(storage.bytes);
}

bool Runtime::matches_original(Operation& /*replay*/, const Storage& dropped, Storage& rebuilt) {
  return sampled_checksum(rebuilt.bytes) == dropped.version->sample;
}

void Runtime::refill(Storage& dropped, Storage& donor) {
  if (const std::exception_ptr error = storages_.finish(donor)) std::rethrow_exception(error);
  if (donor.state == State::kSwapped) load_now(donor);
  storages_.refill(dropped, donor);
  std::erase(retained_, &donor);
  storages_.remove(donor);
  operation_ended_.notify_all();
}

}  // namespace ebbtide
