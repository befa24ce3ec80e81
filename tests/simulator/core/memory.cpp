#include "simulator/core/memory.h"

#include <sys/mman.h>

#include <algorithm>

namespace ebbtide::sim {

Memory::~Memory() {
  while (!mappings_.empty()) unmap(mappings_.begin()->second.span.data);
}

bool Memory::charge(Space space, int device, size_t size) {
  if (space == Space::kDevice) {
    if (faults_[device].strikes() || size > free_bytes(device)) return false;
    ++counters_.device_mallocs;
    device_bytes_[device] += size;
    return true;
  }
  if (counters_.pinned_bytes + size > pinning_limit_.value_or(config_.host_memory)) return false;
  ++counters_.pinned_mallocs;
  counters_.pinned_bytes += size;
  counters_.peak_pinned_bytes = std::max(counters_.peak_pinned_bytes, counters_.pinned_bytes);
  return true;
}

void Memory::refund(Space space, int device, size_t size) {
  if (space == Space::kDevice) {
    ++counters_.device_frees;
    device_bytes_[device] -= size;
  } else {
    counters_.pinned_bytes -= size;
  }
}

size_t Memory::free_bytes(int device) const {
  return config_.capacity -
         std::min(device_bytes_[device] + taken_bytes_[device], config_.capacity);
}

std::byte* Memory::map(Space space, int device, size_t size) {
  void* data = mmap(nullptr, size, PROT_READ | PROT_WRITE,
                    MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (data == MAP_FAILED) return nullptr;
  madvise(data, size, config_.hollow ? MADV_NOHUGEPAGE : MADV_HUGEPAGE);
  const Span span{data, size};
  mappings_[span.begin()] = {span, space, device};
  return span.bytes();
}

void Memory::adopt_pinned(Span span) { mappings_[span.begin()] = {span, Space::kPinned, 0, false}; }

void Memory::unmap(const void* data) {
  const Mapping mapping = mappings_.extract(reinterpret_cast<uintptr_t>(data)).mapped();
  if (mapping.owned) munmap(mapping.span.bytes(), mapping.span.size);
}

Mapping Memory::find(Span span) const {
  const auto next = mappings_.upper_bound(span.begin());
  if (next == mappings_.begin()) return {};
  const Mapping& mapping = std::prev(next)->second;
  const size_t offset = span.begin() - mapping.span.begin();
  const bool inside = offset < mapping.span.size && span.size <= mapping.span.size - offset;
  return inside ? mapping : Mapping{};
}

size_t Memory::take(size_t bytes, int device) {
  const size_t taken = std::min(bytes, free_bytes(device));
  taken_bytes_[device] += taken;
  return taken;
}

void Memory::clear_faults() {
  give_back();
  faults_ = {};
  pinning_limit_.reset();
}

}  // namespace ebbtide::sim
