#pragma once

#include <algorithm>

#include "simulator/core/types.h"

namespace ebbtide::sim {

// Work is numbered from 1 on each stream.
using Tick = uint64_t;

// For each stream, the last of its work that is ordered before some point.
class VectorClock {
 public:
  Tick operator[](StreamId stream) const {
    const auto index = static_cast<size_t>(stream);
    return index < ticks_.size() ? ticks_[index] : 0;
  }

  void raise(StreamId stream, Tick tick) {
    const auto index = static_cast<size_t>(stream);
    if (index >= ticks_.size()) ticks_.resize(index + 1);
    ticks_[index] = std::max(ticks_[index], tick);
  }

  void join(const VectorClock& other) {
    other.for_each([&](StreamId stream, Tick tick) { raise(stream, tick); });
  }

  bool covers(const VectorClock& other) const {
    bool all = true;
    other.for_each([&](StreamId stream, Tick tick) { all = all && (*this)[stream] >= tick; });
    return all;
  }

  template <typename Visit>
  void for_each(Visit visit) const {
    for (uint32_t index = 0; index < ticks_.size(); ++index) {
      if (ticks_[index] != 0) visit(StreamId{index}, ticks_[index]);
    }
  }

 private:
  std::vector<Tick> ticks_;
};

// A point in a stream. It is a value: recording again makes another, and earlier waits keep theirs.
// One that was never recorded is complete.
struct Event {
  VectorClock clock;
  double time = 0;
};

}  // namespace ebbtide::sim
