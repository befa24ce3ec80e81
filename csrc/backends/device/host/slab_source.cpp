#include "backends/device/host/slab_source.h"

#include <bit>
#include <system_error>

#include "os/os.h"

namespace ebbtide {
namespace {

// Of the bytes in blocks.
constexpr double kTolerableWaste = 0.05;

template <typename Next>
Bytes least_wasteful(Bytes first, Next next, Bytes block, Bytes padding, Bytes limit) {
  const auto waste = [&](Bytes slab) {
    const Bytes filled = round_down(slab - padding, block);
    return static_cast<double>(slab - filled) / static_cast<double>(filled);
  };
  Bytes best = first;
  for (Bytes slab = next(first); slab <= limit && waste(best) > kTolerableWaste;
       slab = next(slab)) {
    if (waste(slab) < waste(best)) best = slab;
  }
  return best;
}

}  // namespace

std::shared_ptr<std::byte> map_pageable(Bytes size) try {
  const os::Span span = os::reserve(round_up(size, os::page_size()));
  std::shared_ptr<std::byte> memory(span.data, [span](std::byte*) { os::unmap(span); });
  os::map_anonymous(span);
  os::prefer_huge_pages(span);
  return memory;
} catch (const std::system_error&) {
  return nullptr;
}

Bytes pageable_slab_size(Bytes block, Bytes limit) {
  const Bytes page = os::page_size();
  const auto next = [&](Bytes slab) { return slab + page; };
  return least_wasteful(round_up(block, page), next, block, 0, limit);
}

Bytes pinned_slab_size(Bytes block, Bytes padding, Bytes limit) {
  auto first = static_cast<Bytes>(std::bit_ceil(static_cast<std::uint64_t>(block + padding)));
  while (first < os::page_size() && 2 * first <= limit) first *= 2;
  const auto next = [](Bytes slab) { return 2 * slab; };
  return least_wasteful(first, next, block, padding, limit);
}

}  // namespace ebbtide
