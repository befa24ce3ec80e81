#pragma once

#include <map>
#include <memory>

#include "base/units.h"

namespace ebbtide {

// How long some queued work takes, which may become known only later.
class Timing {
 public:
  virtual ~Timing() = default;

  // The best figure so far.
  virtual Seconds seconds() = 0;
  // Waits for the measurements under way.
  virtual Seconds settled_seconds() = 0;
};

// Of several pieces of work, one after another.
class TotalTiming final : public Timing {
 public:
  void add(const std::shared_ptr<Timing>& part) { ++counts_[part]; }

  Seconds seconds() override { return total(&Timing::seconds); }
  Seconds settled_seconds() override { return total(&Timing::settled_seconds); }

 private:
  Seconds total(Seconds (Timing::*time)()) const {
    Seconds sum = 0;
    for (const auto& [part, count] : counts_) sum += count * ((*part).*time)();
    return sum;
  }

  std::map<std::shared_ptr<Timing>, int> counts_;
};

}  // namespace ebbtide
