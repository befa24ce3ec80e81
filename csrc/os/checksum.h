// To notice that bytes have changed. Not proof against someone who means to hide it.
#pragma once

#include <cstdint>

#include "os/os.h"

namespace ebbtide {

std::uint64_t checksum(os::Span bytes);
// Of a few hundred cache lines, spread evenly.
std::uint64_t sampled_checksum(os::Span bytes);

}  // namespace ebbtide
