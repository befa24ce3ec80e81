#pragma once

#include <map>

#include "simulator/core/types.h"

namespace ebbtide::sim {

enum class Space { kDevice, kPinned, kUnknown };

// The mappings behind device and pinned memory. A page costs nothing until it is touched.
class AddressSpace {
 public:
  AddressSpace() = default;
  AddressSpace(const AddressSpace&) = delete;
  AddressSpace& operator=(const AddressSpace&) = delete;
  ~AddressSpace();

  // Null if the system refuses.
  std::byte* map(Space space, size_t size);
  void unmap(std::byte* data);

  // kUnknown unless one mapping holds all of the span.
  Space find(Span span) const;

 private:
  struct Mapping {
    Space space;
    size_t size;
  };
  std::map<uintptr_t, Mapping> mappings_;
};

}  // namespace ebbtide::sim
