#pragma once

#include <utility>

#include "base/units.h"

namespace ebbtide {

// The room that a budget has to spare, for results that the program would rather recompute but
// need not. Each change makes the step a new kind, with a plan of its own, so it changes seldom.
class SpareBudget {
 public:
  bool grant(Bytes size) {
    asked_ += size;
    if (asked_ > allowance_) return false;
    granted_ += size;
    return true;
  }

  bool matters() const { return asked_ > 0; }
  // `spare` is what the step left of `limit`, had nothing been evicted.
  void end_step(Bytes spare, Bytes limit) {
    const Bytes asked = std::exchange(asked_, 0);
    const Bytes fitting = std::exchange(granted_, 0) + spare - limit / 8;
    const bool much_more = asked > allowance_ && fitting > allowance_ + allowance_ / 4;
    if (spare < 0 || much_more) allowance_ = fitting > 0 ? fitting : 0;
  }

 private:
  Bytes allowance_ = 0;
  Bytes asked_ = 0;  // in this step
  Bytes granted_ = 0;
};

}  // namespace ebbtide
