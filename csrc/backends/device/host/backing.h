#pragma once

#include "backends/device/host/pinned_io.h"
#include "backends/device/host/pinned_pool.h"

namespace ebbtide {

// Where a piece's bytes go when its pinned memory is needed for others. It is written once. Both
// methods run on the store's own threads, and throw SpillError.
class Backing {
 public:
  virtual ~Backing() = default;
  // Returns the bytes that it wrote to a disk.
  virtual Bytes write(os::Span from) = 0;
  virtual void read(os::Span to) = 0;
};

// These must not outlive `pool` and `io`. The first is null if the pool is full.
std::unique_ptr<Backing> pageable_backing(PinnedPool& pool, Bytes size);
std::unique_ptr<Backing> disk_backing(PinnedIo& io, Extent extent);

}  // namespace ebbtide
