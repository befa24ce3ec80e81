#include "simulator/torch/backend.h"

namespace ebbtide::sim {
namespace {

void free_device_block(void* data) { device().free(data); }

using c10::CachingAllocator::StatType;

// Of each pool's share, only what the small one reserves is kept.
void fill(c10::CachingAllocator::StatArray& stats, const Gauge& gauge,
          StatType pool = StatType::AGGREGATE) {
  c10::CachingAllocator::Stat& all = stats[static_cast<size_t>(pool)];
  all.current = static_cast<int64_t>(gauge.current);
  all.peak = static_cast<int64_t>(gauge.peak);
  all.allocated = static_cast<int64_t>(gauge.added);
  all.freed = static_cast<int64_t>(gauge.removed);
}

class DeviceAllocator final : public c10::DeviceAllocator {
 public:
  c10::DataPtr allocate(size_t size) override {
    try {
      void* data = device().allocate(size, current_stream());
      return {data, data, &free_device_block, torch_device()};
    } catch (const OutOfMemory& error) {
      TORCH_CHECK_WITH(OutOfMemoryError, false, error.what());
    }
  }

  c10::DeleterFnPtr raw_deleter() const override { return &free_device_block; }

  void copy_data(void* to, const void* from, size_t size) const override {
    device().copy(current_stream(), Direction::kDeviceToDevice, to, from, size);
  }

  bool initialized() override { return true; }
  void emptyCache(c10::MempoolId_t /*pool*/) override { device().empty_cache(); }

  void recordStream(const c10::DataPtr& data, c10::Stream stream) override {
    if (data.get_deleter() != &free_device_block) return;
    device().record_stream(data.get(), stream_id(stream));
  }

  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(c10::DeviceIndex /*index*/) override {
    const MemoryStats ours = device().memory_stats();
    const Counters counters = device().counters();
    c10::CachingDeviceAllocator::DeviceStats stats;
    fill(stats.allocation, ours.allocations);
    fill(stats.segment, ours.segments);
    fill(stats.requested_bytes, ours.requested_bytes);
    fill(stats.allocated_bytes, ours.allocated_bytes);
    fill(stats.active_bytes, ours.active_bytes);
    fill(stats.reserved_bytes, ours.reserved_bytes);
    fill(stats.reserved_bytes, ours.small_reserved_bytes, StatType::SMALL_POOL);
    stats.num_alloc_retries = static_cast<int64_t>(ours.num_alloc_retries);
    stats.num_ooms = static_cast<int64_t>(ours.num_ooms);
    stats.num_device_alloc = static_cast<int64_t>(counters.device_mallocs);
    stats.num_device_free = static_cast<int64_t>(counters.device_frees);
    return stats;
  }

  void resetAccumulatedStats(c10::DeviceIndex /*index*/) override {
    device().reset_accumulated_stats();
  }

  void resetPeakStats(c10::DeviceIndex /*index*/) override { device().reset_peak_stats(); }

  std::pair<size_t, size_t> getMemoryInfo(c10::DeviceIndex /*index*/) override {
    const MemoryInfo info = device().memory_info();
    return {info.free, info.total};
  }
};

}  // namespace

c10::DeviceAllocator* device_allocator() {
  static auto* const instance = new DeviceAllocator;
  return instance;
}

}  // namespace ebbtide::sim
