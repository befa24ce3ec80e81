#include "engine/recompute/checkpoints.h"

namespace ebbtide {
namespace {

// Whether it combines two tensors of its own size.
bool is_sum(const Version& version) {
  const auto is_alike = [&](const Recipe::Input& input) {
    return input.version->size == version.size;
  };
  return version.recipe && std::ranges::count_if(version.recipe->inputs, is_alike) >= 2;
}

// Whether it goes on from an earlier value of the same sum, which is gone.
bool continues_lost_sum(const Version& version) {
  return is_sum(version) && std::ranges::any_of(version.recipe->inputs, [&](const auto& input) {
           const Version& earlier = *input.version;
           return earlier.holder == nullptr && earlier.size == version.size && is_sum(earlier) &&
                  earlier.recipe->replay->info().kind == version.recipe->replay->info().kind;
         });
}

bool has_live_reader(const Version& version, const Storage* except) {
  return std::ranges::any_of(version.readers, [&](const Recipe* reader) {
    return std::ranges::any_of(reader->results, [&](const std::weak_ptr<Version>& weak) {
      const std::shared_ptr<Version> result = weak.lock();
      const Storage* holder = result ? result->holder : nullptr;
      return holder != nullptr && holder != except && holder->owner && holder->activation;
    });
  });
}

}  // namespace

bool Checkpoints::try_keep(Storage& storage) {
  if (!storage.activation || !storage.version || storage.address_taken || !storage.traced() ||
      !continues_lost_sum(*storage.version) || !has_live_reader(*storage.version, nullptr)) {
    return false;
  }
  kept_.insert(&storage);
  storage.checkpoint = true;
  return true;
}

std::vector<StorageId> Checkpoints::release_inputs_of(const Storage& dying) {
  std::vector<StorageId> released;
  if (kept_.empty() || !dying.version || !dying.version->recipe) return released;
  for (const Recipe::Input& input : dying.version->recipe->inputs) {
    Storage* holder = input.version->holder;
    if (holder != nullptr && holder->checkpoint && !has_live_reader(*input.version, &dying)) {
      release(*holder, released);
    }
  }
  return released;
}

std::vector<StorageId> Checkpoints::release_all() {
  std::vector<StorageId> released;
  for (Storage* storage : std::unordered_set(kept_)) release(*storage, released);
  return released;
}

// One that a rebuild is using waits for the next call.
void Checkpoints::release(Storage& storage, std::vector<StorageId>& released) {
  if (storage.in_use() || (storage.version && storage.version->wanted > 0)) return;
  kept_.erase(&storage);
  storage.checkpoint = false;
  released.push_back(storage.id());
}

}  // namespace ebbtide
