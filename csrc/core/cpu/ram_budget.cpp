#include "cpu/ram_budget.h"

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

// For one large product, MKL has been seen to take 15 MiB a thread, and a fifth of the operands.
constexpr Bytes kBuffersPerThread = 16 * kMiB;

// Transfers of less are hidden anyway, and the code that is in use has to fault in again.
constexpr Bytes kShortageForCode = 256 * kMiB;
// An operator that needs the code's room leaves nothing to evict when its own code faults back.
constexpr Bytes kReturningCode = 32 * kMiB;

}  // namespace

Bytes RamBudget::buffers_for(Bytes need) const {
  const Bytes size = std::min(need / 4, kBuffersPerThread * threads_);
  return size < kBaseHeadroom / 2 ? 0 : size;
}

void RamBudget::leave_free(Bytes size) {
  if (size > left_free_) arena_.set_cap(limit() - (left_free_ = size));
}

bool RamBudget::release_code(bool or_refuse) {
  if (file_backed_with_code_ || !os::features().code_release) return false;
  if (!or_refuse && residency().swapped() + residency().dropped() < kShortageForCode) return false;
  file_backed_with_code_ = process_.read().file_backed;
  os::release_code();
  if (or_refuse) {
    const Bytes gained = *file_backed_with_code_ - process_.read().file_backed;
    returning_code_ = std::clamp<Bytes>(gained, 0, kReturningCode);
  }
  measure();
  return true;
}

void RamBudget::end_step(bool /*planned*/) {
  left_free_ = 0;
  returning_code_ = 0;
  measure();
}

Bytes RamBudget::headroom() const {
  return kBaseHeadroom + kHeadroomPerThread * threads_ + surprise_ + returning_code_;
}

// The rest of the process differs a little from run to run, and grows after a refusal. Another run
// may meet its largest operator before it releases any code.
Bytes RamBudget::with_margin(Bytes enough) const {
  return round_up(enough + released_code_ + 16 * kMiB + enough / 100, kMiB);
}

RamBudget::Words RamBudget::words() const {
  Words words{.tier = "RAM",
              .below = "disk",
              .whole = "the process",
              .overhead = "code, other objects and small tensors"};
  if (bound_by_data_limit_) {
    words.obstacle = " under this process's `ulimit -d`";
    words.remedy = "Raise that limit";
  }
  return words;
}

void RamBudget::measure() {
  const auto [use, held] =
      arena_.with_held([&](Bytes bytes) { return std::pair(process_.read(), bytes); });
  measured_at_ = now();
  resident_ = use.resident;
  peak_ = std::max(peak_, use.resident);
  released_code_ = std::max<Bytes>(file_backed_with_code_.value_or(0) - use.file_backed, 0);
  const Bytes overhead = std::max<Bytes>(use.resident - held, 0);
  Bytes room = total() - headroom() - overhead;

  bound_by_data_limit_ = false;
  if (const std::optional<Bytes> data_limit = os::data_limit()) {
    // A block in flight is read-only, which hides it from this count.
    data_overhead_ =
        residency().idle() ? use.data - held : std::max(data_overhead_, use.data - held);
    const Bytes data_room =
        *data_limit - kBaseDataHeadroom - kDataHeadroomPerThread * threads_ - data_overhead_;
    bound_by_data_limit_ = data_room < std::min(room, storage_cap());
    room = std::min(room, data_room);
  }
  update(overhead, room);
  arena_.set_cap(limit() - left_free_);
}

void RamBudget::measure_if_stale() {
  // No faster than this can the rest of the process fill the room that is left.
  constexpr double kFastestGrowth = 10.0 * kGiB;
  const Seconds safe = static_cast<double>(limit() - residency().resident()) / kFastestGrowth;
  if (now() - measured_at_ > std::clamp(safe, 0.0005, 0.02)) measure();
}

void RamBudget::restart() {
  high_water_mark_ = process_.high_water_mark();
  peak_ = 0;
  take_lowest_limit();
}

Bytes RamBudget::take_peak() {
  // The kernel misses no spike, but it speaks for this period only if its record was broken in it.
  const Bytes mark = process_.high_water_mark();
  if (mark > std::exchange(high_water_mark_, mark)) {
    peak_ = std::max(peak_, mark);
    // A spike that ate most of the headroom will come again in the next step.
    const Bytes excess = mark - (total() - kBaseHeadroom / 2);
    if (excess > 0) surprise_ = std::min(surprise_ + excess, total() / 16);
  }
  return std::exchange(peak_, 0);
}

}  // namespace ebbtide
