#include "runtime/budget.h"

#include <algorithm>
#include <utility>

namespace ebbtide {
namespace {

// For what grows between two measurements: code pages, BLAS buffers, Python's objects, and pages
// touched through the spill file's mappings.
constexpr Bytes kBaseHeadroom = 20 * kMiB;
constexpr Bytes kHeadroomPerThread = 2 * kMiB;

// Larger, because mappings count in full before they are touched, and a malloc past it fails.
constexpr Bytes kBaseDataHeadroom = 80 * kMiB;
constexpr Bytes kDataHeadroomPerThread = 10 * kMiB;

}  // namespace

Bytes Budget::headroom() const { return kBaseHeadroom + kHeadroomPerThread * threads_ + surprise_; }

void Budget::measure(const PageArena& arena, bool settled) {
  const auto [use, held] =
      arena.with_held([&](Bytes bytes) { return std::pair(process_.read(), bytes); });
  measured_at_ = now();
  peak_ = std::max(peak_, use.resident);
  overhead_ = std::max<Bytes>(use.resident - held, 0);
  limit_ = std::min(total_ - headroom() - overhead_, storage_cap_);

  bound_by_data_limit_ = false;
  if (const std::optional<Bytes> data_limit = os::data_limit()) {
    // A block in flight is read-only, which hides it from this count.
    data_overhead_ = settled ? use.data - held : std::max(data_overhead_, use.data - held);
    const Bytes room =
        *data_limit - kBaseDataHeadroom - kDataHeadroomPerThread * threads_ - data_overhead_;
    bound_by_data_limit_ = room < limit_;
    limit_ = std::min(limit_, room);
  }
  lowest_limit_ = std::min(lowest_limit_, limit_);
}

bool Budget::stale(Bytes resident) const {
  // No faster than this can the rest of the process fill the room that is left.
  constexpr double kFastestGrowth = 10.0 * kGiB;
  const Seconds safe = static_cast<double>(limit_ - resident) / kFastestGrowth;
  return now() - measured_at_ > std::clamp(safe, 0.0005, 0.02);
}

void Budget::restart() {
  high_water_mark_ = process_.high_water_mark();
  peak_ = 0;
  lowest_limit_ = limit_;
}

Bytes Budget::take_lowest_limit() { return std::exchange(lowest_limit_, limit_); }

Bytes Budget::take_peak() {
  // The kernel misses no spike, but it speaks for this period only if its record was broken in it.
  const Bytes mark = process_.high_water_mark();
  if (mark > std::exchange(high_water_mark_, mark)) {
    peak_ = std::max(peak_, mark);
    // A spike that ate most of the headroom will come again in the next step.
    const Bytes excess = mark - (total_ - kBaseHeadroom / 2);
    if (excess > 0) surprise_ = std::min(surprise_ + excess, total_ / 16);
  }
  return std::exchange(peak_, 0);
}

}  // namespace ebbtide
