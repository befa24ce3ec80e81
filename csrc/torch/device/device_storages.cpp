#include "device/device_storages.h"

#include <cstring>
#include <unordered_map>

#include "address_watch.h"
#include "cpu/storages.h"
#include "device/device_addresses.h"
#include "dispatch/call.h"
#include "engine_registry.h"
#include "python/python_program.h"

namespace ebbtide {
namespace {

constexpr std::uint64_t kNowhereSize = std::uint64_t{1} << 46U;

void free_on(int index, void* name) {
  if (Accelerator* accelerator = EngineRegistry::at_index(index)) {
    Engine& engine = accelerator->engine();
    engine.on_free(static_cast<std::byte*>(name), Call::current_operation(engine));
  }
}

// A deleter is told only the block's name, so each device has its own.
c10::DeleterFnPtr managed_deleter(c10::Device device) {
  static constexpr auto kDeleters = []<int... kIndices>(std::integer_sequence<int, kIndices...>) {
    return std::array<c10::DeleterFnPtr, sizeof...(kIndices)>{
        [](void* name) { free_on(kIndices, name); }...};
  }
  (std::make_integer_sequence<int, EngineRegistry::kMostAccelerators>());
  return kDeleters[std::clamp<int>(device.index(), 0, kDeleters.size() - 1)];
}

// Another thread may be reading the context, or freeing the storage, so the DataPtr cannot be
// replaced as a whole. Its address is its first member.
void redirect(c10::DataPtr& pointer, void* address) {
  std::memcpy(static_cast<void*>(&pointer), &address, sizeof address);
}

class TorchDeviceOwner final : public Owner {
 public:
  explicit TorchDeviceOwner(c10::StorageImpl* storage)
      : storage_(storage),
        weak_(weak_storage(storage)),
        block_(static_cast<DeviceBlock*>(pointer_of(storage).get_context())) {}

  void* handle() const override { return storage_; }
  bool attached() const override { return pointer_of(storage_).get_context() == block_; }
  std::int64_t holders() const override { return holders_of(weak_); }
  bool watchable() const override { return true; }

  void set_watched(bool watched) override {
    if (attached()) watch_.set(*storage_, watched);
  }

  void set_resident(bool resident) override {
    if (!attached()) return;
    redirect(pointer_of(storage_), resident ? block_->data() : next_nowhere(block_->size()));
  }

 private:
  c10::StorageImpl* storage_;
  WeakStorage weak_;
  DeviceBlock* block_;
  AddressWatch watch_{&on_device_address_taken};
};

// The large storages that are not to be taken over, on all devices.
class UnmanagedStorages {
 public:
  BytesByReason left_alone(c10::Device device) {
    const std::lock_guard lock(mutex_);
    prune();
    BytesByReason reasons;
    for (const auto& [storage, entry] : left_alone_) {
      if (storage->device() == device)
        reasons[entry.reason] += static_cast<Bytes>(storage->nbytes());
    }
    return reasons;
  }

  std::vector<os::Span> blocks(c10::Device device) {
    const std::lock_guard lock(mutex_);
    std::vector<os::Span> found;
    for (const auto& [storage, entry] : left_alone_) {
      if (!entry.reference.expired() && storage->device() == device)
        found.push_back(bytes_of(*storage));
    }
    return found;
  }

  void leave_alone(c10::StorageImpl* storage, const char* reason) {
    Entry entry{weak_storage(storage), reason};
    const std::lock_guard lock(mutex_);
    if (left_alone_.size() >= prune_at_) prune();
    left_alone_.try_emplace(storage, std::move(entry));
  }

  bool is_left_alone(c10::StorageImpl* storage) {
    const std::lock_guard lock(mutex_);
    return left_alone_.contains(storage) || exports_.contains(storage);
  }

  void count_export(c10::StorageImpl* storage, int change) {
    const std::lock_guard lock(mutex_);
    if ((exports_[storage] += change) == 0) exports_.erase(storage);
  }

 private:
  struct Entry {
    WeakStorage reference;
    const char* reason;
  };

  void prune() {
    std::erase_if(left_alone_, [](const auto& entry) { return entry.second.reference.expired(); });
    prune_at_ = 2 * left_alone_.size() + 64;
  }

  std::mutex mutex_;
  std::unordered_map<c10::StorageImpl*, Entry> left_alone_;
  std::unordered_map<c10::StorageImpl*, int> exports_;
  std::size_t prune_at_ = 0;
};

UnmanagedStorages& storages() {
  static auto* const instance = new UnmanagedStorages;
  return *instance;
}

}  // namespace

std::unique_ptr<Owner> TorchDeviceFramework::own(void* handle) {
  return std::make_unique<TorchDeviceOwner>(static_cast<c10::StorageImpl*>(handle));
}

void TorchDeviceFramework::restore(void* handle, std::unique_ptr<Buffer> buffer) {
  c10::DataPtr& pointer = pointer_of(static_cast<c10::StorageImpl*>(handle));
  pointer.release_context();
  pointer = TorchDevice::give(std::move(buffer));
}

BytesByReason TorchDeviceFramework::left_alone() { return storages().left_alone(device_); }

std::vector<os::Span> TorchDeviceFramework::blocks_left_alone() {
  return storages().blocks(device_);
}

Program& TorchDeviceFramework::program() { return python_program(); }

void* next_nowhere(Bytes size) {
  static std::atomic<std::uint64_t> used{0};
  // NOLINTNEXTLINE(*-int-to-ptr)
  return reinterpret_cast<void*>(kNowhere + used.fetch_add(size) % kNowhereSize);
}

std::optional<Operand> as_device_operand(c10::StorageImpl* storage, bool writes) {
  if (storage == nullptr ||
      pointer_of(storage).get_deleter() != managed_deleter(storage->device())) {
    return std::nullopt;
  }
  auto* block = static_cast<DeviceBlock*>(pointer_of(storage).get_context());
  if (block == nullptr) return std::nullopt;
  return Operand{.bytes = block->name(), .handle = storage, .writes = writes};
}

std::optional<Operand> manage(c10::StorageImpl* storage, bool writes,
                              DeviceBackend::Origin origin) {
  if (auto operand = as_device_operand(storage, writes); operand || storage == nullptr)
    return operand;
  Accelerator* const found = EngineRegistry::find(storage->device());
  if (found == nullptr) return std::nullopt;
  Accelerator& accelerator = *found;
  c10::DataPtr& pointer = pointer_of(storage);
  const Bytes size = bytes_of(*storage).size;
  const auto plain = [&] {
    return accelerator.device.allocated(pointer) && storage->resizable() &&
           !storages().is_left_alone(storage);
  };
  if (size < Engine::kSmallest || !plain()) return std::nullopt;
  // Another thread's operator may be reading the address, so it stays in place throughout.
  accelerator.backend.take_over(
      storage, size, origin,
      [&]() -> std::unique_ptr<Buffer> {
        if (!plain()) return nullptr;
        return TorchDevice::take(
            {pointer.get(), pointer.get(), pointer.get_deleter(), pointer.device()});
      },
      [&](DeviceBlock& block) {
        pointer.release_context();
        pointer = c10::DataPtr(block.data(), &block, managed_deleter(accelerator.device.id()),
                               accelerator.device.id());
      });
  return as_device_operand(storage, writes);
}

void leave_alone(c10::StorageImpl* storage, const char* reason) {
  if (bytes_of(*storage).size >= Engine::kSmallest) storages().leave_alone(storage, reason);
}

void count_export(c10::StorageImpl* storage, int change) {
  storages().count_export(storage, change);
}

void place_below(c10::StorageImpl* storage, Bytes size, const SessionOptions& options) {
  Accelerator& accelerator = EngineRegistry::open(storage->device());
  attach(storage, accelerator.backend.allocate_below(
                      size, options, EngineRegistry::standby_store(accelerator, options)));
}

void attach(c10::StorageImpl* storage, DeviceBlock& block) {
  storage->set_data_ptr_noswap(
      {next_nowhere(block.size()), &block, managed_deleter(storage->device()), storage->device()});
  storage->set_nbytes(block.name().size);
  const Operand operand{.bytes = block.name(), .handle = storage};
  EngineRegistry::open(storage->device()).engine().claim({&operand, 1});
}

}  // namespace ebbtide
