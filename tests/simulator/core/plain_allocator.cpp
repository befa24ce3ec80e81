#include "simulator/core/plain_allocator.h"

namespace ebbtide::sim {
namespace {

size_t block_size(size_t size) { return (size + 511) / 512 * 512; }

}  // namespace

void* PlainAllocator::allocate(size_t size, StreamId stream) {
  const std::lock_guard lock(mutex_);
  const size_t rounded = block_size(size);
  const auto cached = cached_.extract({stream, rounded});
  void* data = cached ? cached.mapped() : reserve(rounded, stream);
  if (data == nullptr) {
    release_cache();
    ++stats_.retries;
    data = reserve(rounded, stream);
  }
  if (data == nullptr) {
    ++stats_.failures;
    return nullptr;
  }
  live_.emplace(data, Block{{data, size}, stream});
  machine_->begin_block({data, size});
  stats_.allocated += rounded;
  stats_.ever_allocated += rounded;
  stats_.peak_allocated = std::max(stats_.peak_allocated, stats_.allocated);
  return data;
}

void PlainAllocator::free(void* data) {
  const std::lock_guard lock(mutex_);
  const auto node = live_.extract(data);
  if (node.empty()) return;
  const Block& block = node.mapped();
  const auto locked = machine_.lock();
  for (const StreamId user : block.users) {
    locked->timeline().wait(block.stream, locked->timeline().record(user));
  }
  locked->end_block(block.stream, block.span);
  cached_.emplace(std::pair{block.stream, block_size(block.span.size)}, data);
  stats_.allocated -= block_size(block.span.size);
}

void PlainAllocator::record_stream(const void* data, StreamId stream) {
  const std::lock_guard lock(mutex_);
  if (const auto found = live_.find(data); found != live_.end()) {
    found->second.users.push_back(stream);
  }
}

void PlainAllocator::empty_cache() {
  const std::lock_guard lock(mutex_);
  release_cache();
}

void PlainAllocator::set_cap(size_t bytes) {
  const std::lock_guard lock(mutex_);
  cap_ = bytes;
}

PlainAllocator::Stats PlainAllocator::stats() const {
  const std::lock_guard lock(mutex_);
  return stats_;
}

void PlainAllocator::reset_peaks() {
  const std::lock_guard lock(mutex_);
  stats_.peak_allocated = stats_.allocated;
  stats_.peak_reserved = stats_.reserved;
}

void* PlainAllocator::reserve(size_t size, StreamId stream) {
  if (stats_.reserved + size > cap_) return nullptr;
  const int device = machine_->timeline().device_of(stream);
  void* data = machine_->malloc(Space::kDevice, device, size);
  if (data == nullptr) return nullptr;
  stats_.reserved += size;
  stats_.peak_reserved = std::max(stats_.peak_reserved, stats_.reserved);
  return data;
}

void PlainAllocator::release_cache() {
  for (const auto& [key, data] : cached_) {
    machine_->free(data);
    stats_.reserved -= key.second;
    stats_.ever_released += key.second;
  }
  cached_.clear();
}

}  // namespace ebbtide::sim
