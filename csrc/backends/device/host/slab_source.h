// Slabs: the large pieces of host memory that a PinnedPool cuts into blocks.
#pragma once

#include <cstddef>
#include <memory>

#include "base/units.h"

namespace ebbtide {

class SlabSource {
 public:
  virtual ~SlabSource() = default;

  // `size` is a power of two. Null if it cannot be pinned. Dropping the pointer gives the memory
  // back to the system.
  virtual std::shared_ptr<std::byte> pin(Bytes size) = 0;
};

// Whole pages of ordinary memory, or null if the system refuses them.
std::shared_ptr<std::byte> map_pageable(Bytes size);

// The smallest slab that blocks of size `block` fill to within 5%. If there is none up to `limit`,
// the one that they fill best. It holds one block, even if that is more than `limit`.
Bytes pageable_slab_size(Bytes block, Bytes limit);
// The same among powers of two, of which `padding` bytes cannot be used.
Bytes pinned_slab_size(Bytes block, Bytes padding, Bytes limit);

}  // namespace ebbtide
