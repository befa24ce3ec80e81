// Steps with the same operators often differ in size, as with sequence lengths. Each slot is taken
// to follow a power law: at `scale`, it has its recorded size times exp(elasticity * scale). So
// is each operator's time.
#pragma once

#include <cmath>

#include <unordered_map>

#include "trace/trace.h"

namespace ebbtide {

class Scaling {
 public:
  // Until it has seen two sizes, it guesses that what is shaped like no weight grows in step.
  explicit Scaling(const Trace& known);

  // `other` has the same structure. Returns whether that changed any prediction much.
  bool learn(const Trace& known, const Trace& other);
  // Takes over what `earlier` knew of `earlier_trace`, which has the same structure.
  void inherit(const Trace& known, const Scaling& earlier, const Trace& earlier_trace);
  Trace apply(const Trace& known, double scale) const;
  // Of a step with the same structure.
  double scale_of(const Trace& known, const Trace& other) const;

  // The scale of a live step, from the storages that it has made so far.
  class Estimate {
   public:
    // Returns whether the storage tells anything.
    bool add(const Scaling& scaling, const Trace& known, SlotIndex slot, Bytes size);
    double scale() const { return expected_ > 0 ? std::log(seen_ / expected_) / mean_ : 0; }

   private:
    double seen_ = 0;
    double expected_ = 0;
    double mean_ = 0;  // elasticity, weighted by size
  };

 private:
  double elasticity_of(const Op& op) const;
  bool learn_sizes(const Trace& known, const Trace& other, double& scale);
  bool learn_times(const Trace& known, const Trace& other, double scale);

  std::vector<double> elasticity_;  // for each slot
  // By operators' signatures: what their time has beyond their slots, as attention's does.
  std::unordered_map<Hash, double> time_elasticity_;
  double timed_at_ = 0;  // how far apart the two steps were that gave those
};

}  // namespace ebbtide
