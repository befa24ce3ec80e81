#include "simulator/core/address_space.h"

#include <sys/mman.h>

namespace ebbtide::sim {

AddressSpace::~AddressSpace() {
  for (const auto& [begin, mapping] : mappings_) {
    munmap(reinterpret_cast<void*>(begin), mapping.size);
  }
}

std::byte* AddressSpace::map(Space space, size_t size) {
  void* data = mmap(nullptr, size, PROT_READ | PROT_WRITE,
                    MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (data == MAP_FAILED) return nullptr;
  mappings_[reinterpret_cast<uintptr_t>(data)] = {space, size};
  return static_cast<std::byte*>(data);
}

void AddressSpace::unmap(std::byte* data) {
  munmap(data, mappings_.extract(reinterpret_cast<uintptr_t>(data)).mapped().size);
}

Space AddressSpace::find(Span span) const {
  const auto next = mappings_.upper_bound(span.begin());
  if (next == mappings_.begin()) return Space::kUnknown;
  const auto& [begin, mapping] = *std::prev(next);
  const size_t offset = span.begin() - begin;
  const bool inside = offset < mapping.size && span.size <= mapping.size - offset;
  return inside ? mapping.space : Space::kUnknown;
}

}  // namespace ebbtide::sim
