// clang before 16 cannot parse torch's header, so the linter sees nothing of this file.
#if !defined(__clang_analyzer__) || __clang_major__ >= 16

#include <ATen/core/CachingHostAllocator.h>

#include "simulator/private_use/backend.h"

namespace ebbtide::sim {
namespace {

void free_pinned_block(void* data) {
  if (data != nullptr) machine()->free(data);
}

// It caches nothing, and a free waits for the device.
class HostAllocator final : public at::HostAllocator {
 public:
  // As on CUDA, a failure is not an OutOfMemoryError.
  c10::DataPtr allocate(size_t size) override {
    void* data = size == 0 ? nullptr : machine()->malloc(Space::kPinned, 0, size);
    TORCH_CHECK(data != nullptr || size == 0, "sim could not pin ", size, " bytes");
    return {data, data, &free_pinned_block, c10::DeviceType::CPU};
  }

  void copy_data(void* to, const void* from, size_t size) const override {
    default_copy_data(to, from, size);
  }

  bool record_event(void* /*data*/, void* /*context*/, c10::Stream /*stream*/) override {
    return true;
  }

  void empty_cache() override {}
  at::HostStats get_stats() override { return {}; }
  void reset_accumulated_stats() override {}
  void reset_peak_stats() override {}
};

}  // namespace

void register_host_allocator() { at::setHostAllocator(kDeviceType, new HostAllocator); }

c10::Allocator* pinned_allocator() { return at::getHostAllocator(kDeviceType); }

}  // namespace ebbtide::sim

#endif
