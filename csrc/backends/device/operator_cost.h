#pragma once

#include <optional>
#include <vector>

#include "backends/device/device.h"
#include "base/timing.h"

namespace ebbtide {

// What one operator takes at one set of shapes. Its first few calls are measured, and later ones
// cost nothing to look up. Not thread-safe.
class OperatorCost final : public Timing {
 public:
  struct Estimate {
    Seconds seconds = 0;
    std::optional<Bytes> growth{};
    std::int64_t blocks = 1;
    bool interpolated = false;  // between two runs, and so about as good as a measurement
  };

  explicit OperatorCost(const Estimate& estimate)
      : blocks(estimate.blocks), estimate_(estimate), seconds_(estimate.seconds) {}

  std::optional<Bytes> estimated_growth() const { return estimate_.growth; }
  bool is_interpolated() const { return estimate_.interpolated; }
  bool is_measured() {
    seconds();
    return samples_ > 0;
  }

  // All that it allocates, with its scratch. Empty until it has run.
  std::optional<Bytes> growth;
  std::int64_t blocks;  // the large ones that this is made of

  bool wants_sample() const { return samples_ + std::ssize(pending_) < kSamples; }
  void add_sample(DeviceEventPtr start, DeviceEventPtr end) {
    pending_.push_back({std::move(start), std::move(end)});
  }

  // The shortest of the samples that have ended, else the estimate.
  Seconds seconds() override {
    for (; !pending_.empty() && pending_.front().end->reached(); pending_.erase(pending_.begin())) {
      const Seconds sample = pending_.front().end->since(*pending_.front().start);
      seconds_ = samples_++ == 0 ? sample : std::min(seconds_, sample);
    }
    return seconds_;
  }

  Seconds settled_seconds() override {
    if (estimate_.interpolated) return seconds();
    for (const Sample& sample : pending_) {
      if (!sample.end->reached()) sample.end->synchronize();
    }
    return seconds();
  }

 private:
  // The first call may load code, or search for an algorithm.
  static constexpr int kSamples = 2;

  struct Sample {
    DeviceEventPtr start;
    DeviceEventPtr end;
  };

  const Estimate estimate_;
  Seconds seconds_;
  int samples_ = 0;
  std::vector<Sample> pending_;
};

}  // namespace ebbtide
