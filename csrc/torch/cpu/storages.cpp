#include "cpu/storages.h"

#include <pthread.h>

#include <unordered_map>

#include "address_watch.h"
#include "cpu/allocator.h"
#include "dispatch/regions.h"
#include "engine_registry.h"
#include "python/python_errors.h"
#include "python/python_program.h"
#include "tensor_form.h"

namespace ebbtide {
namespace {

void on_address_taken(c10::StorageImpl* storage) {
  try {
    EngineRegistry::cpu().expose(static_cast<std::byte*>(pointer_of(storage).get()),
                                 current_context());
  } catch (...) {
    rethrow_for_python();
  }
}

// Its lock comes after the engine's. It exists before the engine, so a fork takes them in order.
class ViewedStorages {
 public:
  ViewedStorages() {
    pthread_atfork([] { mutex_.lock(); }, [] { mutex_.unlock(); }, [] { mutex_.unlock(); });
  }

  void add(c10::StorageImpl* storage) {
    const std::lock_guard lock(mutex_);
    if (entries_.size() >= prune_at_) {
      std::erase_if(entries_, [](const auto& entry) { return entry.second.expired(); });
      prune_at_ = 2 * entries_.size() + 64;
    }
    entries_.try_emplace(storage, weak_storage(storage));
    any_ = true;
  }

  bool contains(c10::StorageImpl* storage) const {
    if (!any_) return false;
    const std::lock_guard lock(mutex_);
    return entries_.contains(storage);
  }

 private:
  static inline std::mutex mutex_;
  std::unordered_map<c10::StorageImpl*, WeakStorage> entries_;
  std::size_t prune_at_ = 0;
  std::atomic<bool> any_ = false;
};

ViewedStorages* const viewed_storages = new ViewedStorages;

class TorchOwner final : public Owner {
 public:
  explicit TorchOwner(c10::StorageImpl* storage)
      : storage_(storage), weak_(weak_storage(storage)) {}

  void* handle() const override { return storage_; }

  void set_watched(bool watched) override {
    // The storage may have been given other memory, or turned copy-on-write.
    if (is_managed(pointer_of(storage_))) watch_.set(*storage_, watched);
  }

  bool has_external_view() const override { return ebbtide::has_external_view(storage_); }

  std::int64_t holders() const override { return holders_of(weak_); }

  bool watchable() const override { return is_managed(pointer_of(storage_)); }

 private:
  c10::StorageImpl* storage_;
  WeakStorage weak_;
  AddressWatch watch_{&on_address_taken};
};

class TorchStorages final : public CpuFramework {
 public:
  bool take_over(const Operand& operand, bool capacity) override {
    auto* storage = static_cast<c10::StorageImpl*>(operand.handle);
    // Another thread may have resized it since the operand was made.
    if (pointer_of(storage).get() != operand.bytes.data) return false;
    if (capacity && try_manage(pointer_of(storage))) return true;
    if (left_alone_.size() >= prune_at_) prune();
    if (!left_alone_.contains(storage)) left_alone_.emplace(storage, Entry{weak_storage(storage)});
    return false;
  }

  bool take_over_part(const Operand& operand, const std::function<bool()>& is_suitable) override {
    auto* storage = static_cast<c10::StorageImpl*>(operand.handle);
    c10::DataPtr& pointer = pointer_of(storage);
    if (pointer.get() != operand.bytes.data || !is_slice(pointer)) return false;
    if (left_alone_.size() >= prune_at_) prune();
    Entry& entry = left_alone_.try_emplace(storage, Entry{weak_storage(storage)}).first->second;
    if (std::exchange(entry.unsuitable, true) || !is_suitable()) return false;
    left_alone_.erase(storage);
    manage_slice(pointer);
    return true;
  }

  std::unique_ptr<Owner> own(void* handle) override {
    auto* storage = static_cast<c10::StorageImpl*>(handle);
    return is_managed(pointer_of(storage)) ? std::make_unique<TorchOwner>(storage) : nullptr;
  }

  void give_back(std::byte* data) override { free_unmanaged(data); }

  bool reports_addresses() const override { return compat::kHasMaterializer<>; }
  Program& program() override { return python_program(); }

  TensorForm form_of(const Operand& operand, bool is_result) override {
    return form_of_tensor(operand, is_result);
  }

  BytesByReason left_alone() override {
    prune();
    BytesByReason reasons;
    for (const auto& [storage, entry] : left_alone_) {
      reasons[why_left_alone(pointer_of(storage))] += static_cast<Bytes>(storage->nbytes());
    }
    return reasons;
  }

  std::vector<os::Span> foreign_storages() override {
    std::vector<os::Span> spans;
    for (const auto& [storage, entry] : left_alone_) {
      if (!could_manage(pointer_of(storage))) spans.push_back(bytes_of(*storage));
    }
    return spans;
  }

 private:
  struct Entry {
    WeakStorage reference;
    bool unsuitable = false;  // a slice, but not of a file
  };

  static const char* why_left_alone(const c10::DataPtr& pointer) {
    if (could_manage(pointer)) return kTooManyStorages;
    return kForeignMemory;
  }

  void prune() {
    std::erase_if(left_alone_, [](const auto& entry) {
      return entry.second.reference.expired() || is_managed(pointer_of(entry.first));
    });
    prune_at_ = 2 * left_alone_.size() + 64;
  }

  std::unordered_map<c10::StorageImpl*, Entry> left_alone_;
  std::size_t prune_at_ = 0;
};

}  // namespace

os::Span dense_part(const c10::TensorImpl& tensor, os::Span storage) {
  const c10::DispatchKeySet keys = tensor.key_set();
  const bool plain = keys.has(c10::DispatchKey::Dense) && !keys.has(c10::DispatchKey::Python);
  if (!plain || tensor.has_symbolic_sizes_strides() || !tensor.is_non_overlapping_and_dense())
    return {};
  const auto item = static_cast<Bytes>(tensor.itemsize());
  const os::Span part = storage.part(tensor.storage_offset() * item, tensor.numel() * item);
  return part.end() <= storage.end() ? part : os::Span{};
}

void mark_external_view(c10::StorageImpl* storage) { viewed_storages->add(storage); }

// numpy() leaves a mark of its own, also before any session. A storage with no allocator, such as
// a slice or one from torch.load, is born with it.
bool has_external_view(c10::StorageImpl* storage) {
  return (!storage->resizable() && storage->allocator() != nullptr) ||
         viewed_storages->contains(storage);
}

void end_borrowing(void* /*data*/) {}

c10::Storage borrow(os::Span bytes) {
  return {c10::Storage::use_byte_size_t(), static_cast<std::size_t>(bytes.size),
          c10::DataPtr(bytes.data, nullptr, &end_borrowing, c10::kCPU)};
}

std::vector<Operand> cpu_operands(std::span<c10::StorageImpl* const> storages) {
  std::vector<Operand> operands;
  for (c10::StorageImpl* storage : storages) {
    if (const auto operand = as_operand(storage, false)) operands.push_back(*operand);
  }
  return operands;
}

CpuFramework& cpu_framework() {
  static auto* const instance = new TorchStorages;
  return *instance;
}

}  // namespace ebbtide
