#include "backends/cpu/foreign_census.h"

#include <algorithm>
#include <cstdlib>

namespace ebbtide {
namespace {

constexpr double kShareForCounting = 0.005;
constexpr Seconds kCreditForCounting = 0.25;

}  // namespace

const MappedFiles::Resident& ForeignCensus::count(Framework& framework, Bytes size, Bytes overhead,
                                                  const MemoryUse& use) {
  const Seconds start = now();
  const bool changed = size != size_ || std::abs(overhead - overhead_) >= 2 * kMiB;
  const bool affordable = paid_until_ < start + kCreditForCounting / kShareForCounting;
  if (!expired_ && !(changed && affordable)) return resident_;
  resident_ = files_.count_resident(use, framework.foreign_storages());
  size_ = size;
  overhead_ = overhead;
  expired_ = false;
  paid_until_ = std::max(paid_until_, start) + (now() - start) / kShareForCounting;
  return resident_;
}

}  // namespace ebbtide
