#pragma once

#include <ATen/core/Generator.h>

#include <optional>

namespace ebbtide::sim {

// As on CUDA, the state is a seed and an offset, and each random operator advances the offset.
at::Generator make_generator();
const at::Generator& default_generator();

// Advances the given generator, or else the default one. Returns the seed for one operator.
uint64_t draw_from(const std::optional<at::Generator>& given);

}  // namespace ebbtide::sim
