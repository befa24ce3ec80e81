#include "backends/device/device_budget.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "base/log.h"

namespace ebbtide {
namespace {

constexpr double kFirstGaps = 0.025;
constexpr double kMoreGaps = 0.02;
constexpr double kMostGaps = 0.3;
// Another run with the budget that was found has its blocks in other places.
constexpr Bytes kSpareForGrowth = 25;
constexpr Bytes kLargerStaging = 8 * kMiB;  // which that run's link takes
constexpr int kFewRetries = 2;
constexpr int kMostRetriesInVain = 8;
constexpr int kMostPatience = 1024;
constexpr int kCallsPerMeasurement = 32;

}  // namespace

DeviceBudget::DeviceBudget(const SessionOptions& options, const StorageTable& storages,
                           Device& device, const int& kernels)
    : Budget(BudgetModel::Kind::kDevice, options, storages),
      device_(device),
      kernels_(kernels),
      ceiling_(options.budget),
      gaps_(kFirstGaps),
      retries_before_(device.memory().retries),
      failures_before_(device.memory().failures) {}

Budget::Words DeviceBudget::words() const {
  Words words{.tier = "device",
              .place = " on " + device_.name(),
              .below = "host or disk",
              .whole = "the device's memory",
              .overhead = "small tensors and workspaces",
              .out_of_memory = "CUDA out of memory"};
  if (ceiling_ < total()) {
    words.obstacle = ", since the device does not have that much free";
    words.remedy = "End what else uses the device";
  }
  return words;
}

BytesByReason DeviceBudget::break_down(Bytes overhead) const {
  Bytes small = memory_.small_allocated;
  for (const Storage& storage : storages().all()) {
    if (storage.takes_memory() && storage.size() <= kMiB) small -= storage.size();
  }
  small = std::clamp<Bytes>(small, 0, overhead);
  return {{"tensors under 64 KiB", small}, {"libraries' workspaces", overhead - small}};
}

void DeviceBudget::grow_to_reserved() {
  const Bytes reserved = device_.memory().reserved;
  if (reserved > total())
    grow_to(reserved + reserved / kSpareForGrowth + std::min(reserved / 16, kLargerStaging));
}

void DeviceBudget::measure() {
  memory_ = device_.memory();
  peak_ = std::max(peak_, memory_.reserved);
  most_small_ = std::max(most_small_, memory_.small_reserved);
  if (kernels_ == 0) {
    most_in_step_ = std::max(most_in_step_, memory_.allocated - storages().resident());
  }
  update({.model = {.kind = BudgetModel::Kind::kDevice,
                    .overhead = std::max(most_in_step_, most_in_last_step_),
                    .headroom_share = gaps_},
          .ceiling = ceiling_,
          .reserved = memory_.reserved});
}

void DeviceBudget::measure_if_stale() {
  if (++calls_ % kCallsPerMeasurement == 0) measure();
}

void DeviceBudget::measure_fully() {
  ceiling_ = std::min(total(), device_.memory().reserved + device_.vacant());
  measure();
}

void DeviceBudget::end_step(bool planned) {
  measure_fully();
  const std::int64_t retries = memory_.retries - std::exchange(retries_before_, memory_.retries);
  cramped_ = retries > 0 || memory_.reserved > total();
  const std::int64_t failures =
      memory_.failures - std::exchange(failures_before_, memory_.failures);
  if (planned) adjust_headroom(retries - excused_, failures - excused_);
  log_debug("the allocator retried ", retries, " times and failed ", failures, " times; headroom ",
            gaps_, " of the budget");
  lacked_holes_ = excused_ = 0;
  // Only an allocator that cannot be capped gets here.
  if (memory_.reserved > total()) device_.empty_cache();
  most_in_last_step_ = std::exchange(most_in_step_, 0);
  calls_ = 0;
  measure();
}

// Headroom that was taken back too soon stays twice as long the next time, so a job that needs it
// pays for few trials.
void DeviceBudget::adjust_headroom(std::int64_t retries, std::int64_t failures) {
  // A retry or two that succeed cost less than more headroom would. Where each of several streams
  // has its own cached blocks, as under FSDP, a few more come whatever the headroom.
  const std::int64_t before = std::exchange(retries_when_grown_, 0);
  retries_persist_ = retries_persist_ || (before > 0 && retries >= before);
  const bool retried = retries > (retries_persist_ ? kMostRetriesInVain : kFewRetries);
  if (retried && failures == 0) retries_when_grown_ = retries;
  const bool failed = failures > 0 || retried || memory_.reserved > total();
  if (failed || lacked_holes_ > kFewRetries) {
    gaps_ = std::min(gaps_ + (failures > kFewRetries ? 2 * kMoreGaps
                              : failed               ? kMoreGaps
                                                     : kMoreGaps / 2),
                     kMostGaps);
    if (std::exchange(shrunk_, false)) patience_ = std::min(2 * patience_, kMostPatience);
    easy_steps_ = 0;
  } else if (!cramped_ && gaps_ > kFirstGaps && ++easy_steps_ >= patience_) {
    gaps_ = std::max(std::min(gaps_ - kMoreGaps, std::midpoint(gaps_, kFirstGaps)), kFirstGaps);
    shrunk_ = true;
    easy_steps_ = 0;
  }
}

void DeviceBudget::reset_headroom() { gaps_ = kFirstGaps; }

void DeviceBudget::restart() {
  record_ = device_.memory().peak_reserved;
  peak_ = 0;
  take_lowest_limit();
}

Bytes DeviceBudget::take_peak() {
  // The allocator misses no spike, but its record speaks for this period only if it changed in it.
  if (memory_.peak_reserved != std::exchange(record_, memory_.peak_reserved)) {
    peak_ = std::max(peak_, record_);
  }
  return std::exchange(peak_, 0);
}

}  // namespace ebbtide
