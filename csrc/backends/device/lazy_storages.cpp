#include "backends/device/lazy_storages.h"

#include "base/log.h"

namespace ebbtide {

void LazyStorages::initialize_if_due(const Storage& storage) {
  if (initializers_.empty() || storage.state != State::kResident) return;
  const auto pending = initializers_.find(storage.id());
  if (pending == initializers_.end()) return;
  DeviceBlock& block = context_.blocks.of(storage);
  block.prepare_write();
  pending->second(block.data());
  initializers_.erase(pending);
}

void LazyStorages::note_loads(const Operation& operation) {
  for_each_pinned(context_.storages(), operation, [&](const Storage& storage) {
    if (storage.unmovable == UnmovableReason::kBelow) loaded_.push_back(storage.id());
  });
}

void LazyStorages::send_back_idle() {
  StorageTable& storages = context_.storages();
  std::erase_if(loaded_, [&](StorageId id) {
    Storage* storage = storages.find(id);
    if (storage == nullptr || storage->unmovable != UnmovableReason::kBelow) return true;
    if (storage->in_use()) return false;
    try {
      storages.interrupt(*storage);
      if (storage->state == State::kResident) storages.start_out(*storage, Reason::kPlan);
    } catch (const std::exception& error) {
      log_debug("a tensor in swapped memory stays on the device for now: ", error.what());
      return false;
    }
    return !storages.finish(*storage);
  });
}

}  // namespace ebbtide
