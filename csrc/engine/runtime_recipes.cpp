// Recording recipes, and keeping what they read for as long as a dropped storage needs it.
#include "base/log.h"
#include "engine/engine.h"
#include "os/checksum.h"

namespace ebbtide {
namespace {

constexpr Bytes kLeastForRecipes = 4 * kMiB;
constexpr Bytes kMostForRecipes = 64 * kMiB;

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

// A recipe reads nothing that the program could change unseen: it reads a snapshot, or there is no
// recipe. Weights are the exception, since any that is older than the session or was saved has an
// address that someone knew once. They are checksummed.
bool Runtime::record(Operation& operation, Recording& recording, Seconds seconds) {
  const auto whole = [&](os::Span bytes) {
    Storage* storage = storages_.find(bytes.data);
    const bool same = storage != nullptr && storage->bytes.data == bytes.data &&
                      storage->bytes.size == bytes.size;
    return same ? storage : nullptr;
  };
  const auto is_new = [&](const Storage* storage) {
    const auto pin = std::ranges::find(operation.pinned, storage->id(), &Pin::storage);
    return pin != operation.pinned.end() && pin->allocated;
  };
  // A replay would miss another thread's write to one of its arguments, or see too much of it.
  const auto written_by_another = [&](const Pin& pin) {
    const Storage* storage = pin.allocated ? nullptr : storages_.find(pin.storage);
    return storage != nullptr && (pin.met_writer || storage->writes != pin.known_writes);
  };
  if (std::ranges::any_of(operation.pinned, written_by_another)) return false;
  // The one write that it declared must be the only one seen, and to bytes that can be made again.
  const auto target = std::ranges::find_if(recording.inputs, &Recording::Input::overwritten);
  const bool in_place = target != recording.inputs.end();
  if (operation.overwritten.size() != (in_place ? 1U : 0U)) return false;
  const std::shared_ptr<Version> before = in_place ? operation.overwritten.front() : nullptr;
  if (in_place && !(before && before->recipe)) return false;

  std::vector<Storage*> results;
  Bytes made = 0;
  for (const os::Span bytes : recording.results) {
    Storage* storage = results.emplace_back(whole(bytes));
    if (storage == nullptr || storage->version || !storage->watched()) return false;
    const bool overwritten = in_place && bytes.data == target->bytes.data;
    if (overwritten ? before->size != bytes.size : !is_new(storage)) return false;
    made += bytes.size;
  }
  bool unwatched = false;
  bool copies = false;
  for (const Recording::Input& input : recording.inputs) {
    Storage* storage = whole(input.bytes);
    if (input.foreign ? storages_.find(input.bytes.data) != nullptr : storage == nullptr) {
      return false;
    }
    if (storage != nullptr && storage->unmovable == UnmovableReason::kCollective) return false;
    if (storage != nullptr && input.activation) mark_activation(*storage);
    if (storage != nullptr && storage->watched()) continue;
    if (storage != nullptr && !storage->addressable) return false;
    if (!is_worth_a_checksum(input, recording, operation.info)) return false;
    unwatched = true;
    if (input.weight) continue;
    // Until the results outweigh the input, keeping them is cheaper than a snapshot.
    if (storage == nullptr || (storage->unrecorded += made) <= input.bytes.size) return false;
    copies = true;
  }
  for (Storage* storage : results) {
    if (recording.in_graph) mark_activation(*storage);
  }
  // Checksums and copies take time, which a step that drops nothing need not spend.
  if ((unwatched || recording.replay->owes_copies()) && !session_->may_drop()) return true;
  const auto is_new_foreign = [&](const Recording::Input& input) {
    return input.foreign && !recipes_.find_foreign(input.bytes.data);
  };
  if (std::ranges::any_of(recording.inputs, is_new_foreign)) recipes_.forget_unused_foreign();
  if (copies) discard_unneeded();
  const Bytes total = session_->budget().total();
  const Bytes space =
      std::clamp(total / 64, std::min(kLeastForRecipes, total / 16), kMostForRecipes);
  if (!recipes_.make_space(space) || (in_place && !before->recipe)) return false;
  if (!recording.replay->make_copies()) return false;

  std::vector<Recipe::Input> inputs;
  for (const Recording::Input& input : recording.inputs) {
    Storage* storage = whole(input.bytes);
    const bool watched = storage != nullptr && storage->watched();
    if (input.overwritten) {
      inputs.push_back({.version = before, .overwritten = true});
      continue;
    }
    inputs.push_back({.version = storage == nullptr        ? recipes_.version_of(input.bytes)
                                 : watched || input.weight ? RecipeBook::version_of(*storage)
                                                           : snapshot_of(*storage)});
    Version* version = inputs.back().version.get();
    if (version == nullptr || version->moved()) return false;
    // The operator may have read uninitialised bytes, which no replay would give again.
    if (!version->defined) version->recipe.reset();
    if (!watched && input.weight) inputs.back().checksum = checksum(input.bytes);
  }
  const auto recipe =
      std::make_shared<Recipe>(recipes_, std::move(recording.replay), std::move(inputs), seconds);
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

std::shared_ptr<Version> Runtime::snapshot_of(Storage& storage) noexcept try {
  std::shared_ptr<Version> last = storage.snapshot.lock();
  if (last && last->present() && last->sample == checksum(storage.bytes)) return last;
  if (!session_->evictor().make_room(storage.size() + os::page_size())) return nullptr;
  Storage& copy = copy_of(nullptr, Version{.size = storage.bytes.size, .holder = &storage});
  retain(copy);
  const std::shared_ptr<Version>& version = RecipeBook::version_of(copy);
  version->snapshot = true;
  version->sample = checksum(copy.bytes);
  storage.snapshot = version;
  return version;
} catch (const std::exception& error) {
  log_debug("no snapshot of a recipe's input: ", error.what());
  return nullptr;
}

void Runtime::discard_snapshots() {
  for (const Storage* storage : retained_) {
    if (storage->version) storage->version->snapshot = false;
  }
  discard_unneeded();
}

void Runtime::mark_activation(Storage& storage) {
  if (!std::exchange(storage.activation, true)) session_->trace_droppable(storage);
}

void Runtime::before_write(Lock& lock, Operation& operation, const Operand& operand) {
  if (const auto version = recipes_.find_foreign(operand.bytes.data)) {
    release_version(lock, operation, version);
    operation.overwritten.emplace_back();
  }
  Storage* storage = storages_.find(operand.bytes.data);
  if (storage == nullptr) return;
  ++storage->writes;
  const auto pin = std::ranges::find(operation.pinned, storage->id(), &Pin::storage);
  if (pin == operation.pinned.end() || pin->allocated) return;
  ++pin->known_writes;
  if (std::exchange(pin->written, true)) return;
  ++storage->writers;
  const std::shared_ptr<Version> version = operation.overwritten.emplace_back(storage->version);
  if (version) release_version(lock, operation, version);
}

// A copy is quick, but copies of every weight would outweigh the one forgotten tensor that they
// serve. So it rebuilds instead once the copies would be the larger, for as long as that gets
// anywhere: room for one dependent may be made by dropping another.
void Runtime::release_version(Lock& lock, Operation& operation,
                              const std::shared_ptr<Version>& version) {
  Bytes fewest = kUnlimited;
  // One that is retained in a mapping can still be written, through another slice of that.
  while (version->holder == nullptr || !version->holder->retained ||
         version->holder->block->exposed()) {
    if (version->wanted > 0) {
      wait_for_others(lock, operation);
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
      rebuild(lock, operation, dependents);
      continue;
    }
    reserve_and_load(lock, operation, round_up(version->size + kKernelAlignment, os::page_size()));
    await_loads(operation);
    if (version->wanted == 0 && version->present()) preserve(&operation, version);
  }
}

void Runtime::invalidate_version(Version& version) {
  const std::shared_ptr<Version> alive =
      version.holder != nullptr ? version.holder->version : nullptr;
  recipes_.detach(version);
  if (!version.recipe) RecipeBook::abandon(version);
}

void Runtime::preserve(Operation* operation, const std::shared_ptr<Version>& version) {
  Storage& copy = copy_of(operation, *version);
  retain(copy);
  recipes_.detach(*version);
  RecipeBook::attach(copy, version);
}

void Runtime::retain(Storage& storage) {
  storage.retained = true;
  storages_.set_unmovable(storage, UnmovableReason::kNone);
  retained_.push_back(&storage);
}

bool Runtime::is_needed(const Storage& storage) {
  const Version* version = storage.version.get();
  if (version == nullptr || version->dropped()) return false;
  if (version->wanted > 0 || (version->snapshot && !version->readers.empty())) return true;
  return !version->recipe && RecipeBook::has_dependents(*version);
}

void Runtime::discard_unneeded() {
  std::erase_if(retained_, [&](Storage* storage) {
    if (storage->pins > 0 || storage->awaited > 0 || is_needed(*storage)) return false;
    std::byte* data = storage->bytes.data;
    if (remove(*storage)) framework_.give_back(data);
    return true;
  });
}

}  // namespace ebbtide
