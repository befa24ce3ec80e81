#include "device/pinned_slabs.h"

#include <ATen/Context.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <torch/headeronly/version.h>

#include "engine_registry.h"

// Clang before 16 cannot parse the host allocator's header in torch 2.16.
#if defined(__clang__) && __clang_major__ < 16 && TORCH_VERSION_MINOR >= 16
#define EBBTIDE_NO_HOST_ALLOCATOR_HEADER
#else
#include <ATen/core/CachingHostAllocator.h>
#endif

namespace ebbtide {
namespace {

void empty_host_cache(c10::DeviceType type) {
#ifdef EBBTIDE_NO_HOST_ALLOCATOR_HEADER
  if (at::getAccelerator() == type) at::accelerator::emptyHostCache();
#else
  if (at::HostAllocator* allocator = at::getHostAllocator(type)) allocator->empty_cache();
#endif
}

class TorchSlab {
 public:
  // Without the guards, a thread that has set no device would start a context on the first one.
  TorchSlab(c10::Device device, Bytes size) : device_(device) {
    c10::Allocator* allocator = at::globalContext().getPinnedMemoryAllocator(device.type());
    const c10::OptionalDeviceGuard here(indexed());
    memory_ = allocator->allocate(size);
  }

  ~TorchSlab() {
    try {
      const c10::OptionalDeviceGuard here(indexed());
      // This only moves it to torch's cache, where it would stay pinned.
      memory_.clear();
      // That records events, and the cache keeps it until they pass. Unpinning waits anyway.
      const c10::impl::VirtualGuardImpl backend(device_.type());
      const c10::Device own = backend.getDevice();
      backend.synchronizeDevice(own.index());
      // All devices of a session copy to and from a slab.
      EngineRegistry::for_each_accelerator([&](Accelerator& each) {
        if (each.device.id().type() != own.type() || each.device.id() == own) return;
        const c10::DeviceGuard there(each.device.id());
        backend.synchronizeDevice(each.device.id().index());
      });
      empty_host_cache(device_.type());
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch)
      // The device has failed, which its next use reports, or the driver has shut down.
    }
  }

  std::byte* data() const { return static_cast<std::byte*>(memory_.get()); }

 private:
  std::optional<c10::Device> indexed() const {
    return device_.has_index() ? std::optional(device_) : std::nullopt;
  }

  c10::Device device_;
  c10::DataPtr memory_;
};

class TorchSlabs final : public SlabSource {
 public:
  explicit TorchSlabs(c10::Device device) : device_(device) {}

  std::shared_ptr<std::byte> pin(Bytes size) override {
    try {
      const auto slab = std::make_shared<TorchSlab>(device_, size);
      if (slab->data() != nullptr) return {slab, slab->data()};
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch)
      // Back ends have no common error for a refusal, or for having no pinned memory at all.
    }
    return nullptr;
  }

 private:
  c10::Device device_;
};

}  // namespace

std::shared_ptr<SlabSource> pinned_slabs(c10::Device device) {
  return std::make_shared<TorchSlabs>(device);
}

}  // namespace ebbtide
