#include "simulator/private_use/backend.h"

namespace ebbtide::sim {
namespace {

void free_device_block(void* data) { plain_allocator().free(data); }

class DeviceAllocator final : public c10::DeviceAllocator {
 public:
  c10::DataPtr allocate(size_t size) override {
    void* data = size == 0 ? nullptr : plain_allocator().allocate(size, current_stream());
    TORCH_CHECK_WITH(OutOfMemoryError, data != nullptr || size == 0,
                     "sim out of memory. Tried to allocate ", size, " bytes.");
    return {data, data, &free_device_block, torch_device()};
  }

  c10::DeleterFnPtr raw_deleter() const override { return &free_device_block; }

  void copy_data(void* to, const void* from, size_t size) const override {
    machine()->copy(current_stream(), Direction::kDeviceToDevice, to, from, size);
  }

  bool initialized() override { return true; }
  void emptyCache(c10::MempoolId_t /*pool*/) override { plain_allocator().empty_cache(); }

  void recordStream(const c10::DataPtr& data, c10::Stream stream) override {
    if (data.get_deleter() != &free_device_block) return;
    plain_allocator().record_stream(data.get(), stream_id(stream));
  }

  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(c10::DeviceIndex /*index*/) override {
    const PlainAllocator::Stats ours = plain_allocator().stats();
    const auto all = static_cast<size_t>(c10::CachingAllocator::StatType::AGGREGATE);
    c10::CachingDeviceAllocator::DeviceStats stats;
    stats.allocated_bytes[all].current = ours.allocated;
    stats.allocated_bytes[all].peak = ours.peak_allocated;
    stats.allocated_bytes[all].allocated = ours.ever_allocated;
    stats.reserved_bytes[all].current = ours.reserved;
    stats.reserved_bytes[all].peak = ours.peak_reserved;
    stats.reserved_bytes[all].freed = ours.ever_released;
    stats.num_alloc_retries = ours.retries;
    stats.num_ooms = ours.failures;
    return stats;
  }

  void resetAccumulatedStats(c10::DeviceIndex /*index*/) override {
    TORCH_CHECK_NOT_IMPLEMENTED(false, "sim resets only its peaks");
  }

  void resetPeakStats(c10::DeviceIndex /*index*/) override { plain_allocator().reset_peaks(); }

  std::pair<size_t, size_t> getMemoryInfo(c10::DeviceIndex /*index*/) override {
    const auto locked = machine().lock();
    return {locked->memory().free_bytes(0), locked->config().total};
  }
};

}  // namespace

c10::DeviceAllocator* device_allocator() {
  static auto* const instance = new DeviceAllocator;
  return instance;
}

}  // namespace ebbtide::sim
