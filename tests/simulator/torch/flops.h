#pragma once

#include <ATen/core/ivalue.h>

#include <string_view>

namespace ebbtide::sim {

using Values = c10::ArrayRef<c10::IValue>;
using CountFlops = double (*)(Values arguments, Values results);

// Null for an operator whose time is that of its memory traffic.
CountFlops flop_counter(std::string_view name);

}  // namespace ebbtide::sim
