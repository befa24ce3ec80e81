#include "pinned_slabs.h"

#include <ATen/Context.h>
#include <ATen/core/CachingHostAllocator.h>

namespace ebbtide {
namespace {

class TorchSlab {
 public:
  TorchSlab(c10::DeviceType type, Bytes size)
      : type_(type), memory_(at::globalContext().getPinnedMemoryAllocator(type)->allocate(size)) {}

  ~TorchSlab() {
    try {
      // This only moves it to torch's cache, where it would stay pinned.
      memory_.clear();
      if (at::HostAllocator* allocator = at::getHostAllocator(type_)) allocator->empty_cache();
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch)
      // The device has failed, which its next use reports, or the driver has shut down.
    }
  }

  std::byte* data() const { return static_cast<std::byte*>(memory_.get()); }

 private:
  c10::DeviceType type_;
  c10::DataPtr memory_;
};

class TorchSlabs final : public SlabSource {
 public:
  explicit TorchSlabs(c10::DeviceType type) : type_(type) {}

  std::shared_ptr<std::byte> pin(Bytes size) override {
    try {
      const auto slab = std::make_shared<TorchSlab>(type_, size);
      if (slab->data() != nullptr) return {slab, slab->data()};
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch)
      // Back ends have no common error for a refusal, or for having no pinned memory at all.
    }
    return nullptr;
  }

 private:
  c10::DeviceType type_;
};

}  // namespace

std::shared_ptr<SlabSource> pinned_slabs(c10::DeviceType type) {
  return std::make_shared<TorchSlabs>(type);
}

}  // namespace ebbtide
