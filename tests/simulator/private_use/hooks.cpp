#include <ATen/Context.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>

#include "simulator/private_use/backend.h"
#include "simulator/private_use/generator.h"

namespace ebbtide::sim {
namespace {

class Hooks final : public at::PrivateUse1HooksInterface {
 public:
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex /*index*/) const override { return true; }
  c10::DeviceIndex deviceCount() const override { return 1; }
  c10::DeviceIndex getCurrentDevice() const override { return 0; }

  const at::Generator& getDefaultGenerator(c10::DeviceIndex /*index*/) const override {
    return default_generator();
  }

  at::Generator getNewGenerator(c10::DeviceIndex /*index*/) const override {
    return make_generator();
  }

  c10::Allocator* getPinnedMemoryAllocator() const override { return pinned_allocator(); }

  bool isPinnedPtr(const void* data) const override {
    return machine()->memory().find({data, 1}).space == Space::kPinned;
  }

  c10::Device getDeviceFromPtr(void* data) const override {
    TORCH_CHECK(machine()->memory().find({data, 1}).space != Space::kUnknown, data,
                " is neither device nor pinned memory");
    return torch_device();
  }

  void resizePrivateUse1Bytes(const c10::Storage& storage, size_t size) const override {
    resize_storage(storage, size);
  }
};

}  // namespace

void register_hooks() {
  c10::SetAllocator(kDeviceType, device_allocator());
  at::RegisterPrivateUse1HooksInterface(new Hooks);
  at::globalContext().lazyInitDevice(kDeviceType);
}

}  // namespace ebbtide::sim
