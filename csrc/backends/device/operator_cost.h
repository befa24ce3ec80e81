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
  explicit OperatorCost(Seconds guess) : seconds_(guess) {}

  // All that it allocates, with its scratch. Empty until it has run.
  std::optional<Bytes> growth;

  bool wants_sample() const { return samples_ + std::ssize(pending_) < kSamples; }
  void add_sample(DeviceEventPtr start, DeviceEventPtr end) {
    pending_.push_back({std::move(start), std::move(end)});
  }

  // The shortest of the samples that have ended, else the guess.
  Seconds seconds() override {
    for (; !pending_.empty() && pending_.front().end->reached(); pending_.erase(pending_.begin())) {
      const Seconds sample = pending_.front().end->since(*pending_.front().start);
      seconds_ = samples_++ == 0 ? sample : std::min(seconds_, sample);
    }
    return seconds_;
  }

  Seconds settled_seconds() override {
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

  Seconds seconds_;
  int samples_ = 0;
  std::vector<Sample> pending_;
};

}  // namespace ebbtide
