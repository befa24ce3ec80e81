#pragma once

#include <c10/core/Device.h>

#include "backends/device/host/slab_source.h"

namespace ebbtide {

// Slabs from torch's pinned allocator for that kind of device, which the first slab initialises.
// Giving a slab back may wait for the device, as the driver's call to unpin memory does.
// With no index, the device is the calling thread's current one.
std::shared_ptr<SlabSource> pinned_slabs(c10::Device device);

}  // namespace ebbtide
