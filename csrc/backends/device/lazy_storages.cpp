#include "backends/device/lazy_storages.h"

#include "backends/device/host/mapped_buffer.h"
#include "base/errors.h"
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

bool LazyStorages::use_in_place(const Operation& operation, Bytes larger_than) {
  bool any = false;
  for_each_pinned(context_.storages(), operation, [&](Storage& storage) {
    if (storage.unmovable != UnmovableReason::kBelow || storage.state != State::kSwapped ||
        storage.size() <= larger_than || !context_.device.maps_pinned_memory()) {
      return;
    }
    try {
      move_to_mapped_memory(storage);
      any = true;
    } catch (const NoRoom& error) {
      log_debug("a tensor in swapped memory cannot be used in place: ", error.what());
    }
  });
  return any;
}

// Its pieces may be on disk, or still on their way, so they pass through the device.
void LazyStorages::move_to_mapped_memory(Storage& storage) {
  constexpr Bytes kPart = kMiB;
  Device& device = context_.device;
  DeviceBlock& block = context_.blocks.of(storage);
  const Bytes length = storage.bytes.size;
  auto mapped = std::make_unique<MappedBuffer>(device, context_.session->host.store(), length);
  for (Bytes done = 0; block.has_copy() && done < length; done += kPart) {
    const std::unique_ptr<Buffer> part = device.allocate(kPart);
    const Bytes size = std::min(kPart, length - done);
    context_.link().read(block, done, {part->data(), size});
    device.copy_to_host({mapped->data() + done, part->data(), size}, device.current_stream());
  }
  block.settle_in(std::move(mapped));
  context_.storages().note_in_place(storage);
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
