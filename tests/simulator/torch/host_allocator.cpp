// clang before 16 cannot parse torch's header, so the linter sees nothing of this file.
#if !defined(__clang_analyzer__) || __clang_major__ >= 16

#include <ATen/core/CachingHostAllocator.h>

#include "simulator/torch/backend.h"

namespace ebbtide::sim {
namespace {

void free_pinned_block(void* data) { device().free_pinned(data); }

class HostAllocator final : public at::HostAllocator {
 public:
  // As on CUDA, a failure is not an OutOfMemoryError.
  c10::DataPtr allocate(size_t size) override {
    try {
      void* data = device().allocate_pinned(size);
      return {data, data, &free_pinned_block, c10::DeviceType::CPU};
    } catch (const PinningFailed& error) {
      TORCH_CHECK(false, error.what());
    }
  }

  void copy_data(void* to, const void* from, size_t size) const override {
    default_copy_data(to, from, size);
  }

  bool record_event(void* data, void* context, c10::Stream stream) override {
    return device().record_pinned(context, stream_id(stream)) ||
           device().record_pinned(data, stream_id(stream));
  }

  void empty_cache() override { device().empty_pinned_cache(); }

  at::HostStats get_stats() override {
    const Counters counters = device().counters();
    at::HostStats stats;
    stats.allocated_bytes.current = static_cast<int64_t>(counters.pinned_bytes);
    stats.allocated_bytes.peak = static_cast<int64_t>(counters.peak_pinned_bytes);
    stats.num_host_alloc = static_cast<int64_t>(counters.pinned_mallocs);
    return stats;
  }

  void reset_accumulated_stats() override { refuse_reset(); }
  void reset_peak_stats() override { refuse_reset(); }

 private:
  static void refuse_reset() {
    TORCH_CHECK_NOT_IMPLEMENTED(false, "sim resets pinned statistics only in configure()");
  }
};

}  // namespace

void register_host_allocator() { at::setHostAllocator(kDeviceType, new HostAllocator); }

c10::Allocator* pinned_allocator() { return at::getHostAllocator(kDeviceType); }

}  // namespace ebbtide::sim

#endif
