#pragma once

#include <map>
#include <tuple>
#include <vector>

#include "engine/operation.h"

namespace ebbtide {

// What operators take from malloc while they run. Some come with an estimate. For the rest it
// learns from how the process's overhead rose during earlier calls. Not thread-safe: the engine's
// lock covers it.
class ScratchBook {
 public:
  // One operator that has begun and not ended.
  struct Running {
    const Operation* operation;
    Bytes size;  // of its arguments
    Bytes overhead_before;
    Bytes highest_overhead;
    Scratch learnt{};
    bool watched = false;  // the overhead is to be measured often while it runs
    Bytes traced = 0;      // added to the operation's allocations
    Bytes set_aside = 0;   // kept free of storages

    Scratch expected() const {
      return {std::max(learnt.least, operation->scratch.least),
              std::max(learnt.most, operation->scratch.most)};
    }
    bool has_grown() const;
  };

  // The first call for an operation begins its entry. New kinds of call are watched if `tight`.
  Running& enter(const Operation& operation, Bytes overhead, bool tight);
  Running* find(const Operation& operation);
  void observe(Bytes overhead);
  void end(const Operation& operation, Bytes overhead);
  void forget_running() { running_.clear(); }
  // After an overshoot, which may have been scratch that was missed.
  void watch_again();

  bool watches() const;
  Bytes set_aside() const;
  // The part of that which the operators have taken by now, and which is in the overhead.
  Bytes taken(Bytes overhead) const;

 private:
  // An operator, and its arguments' size to within a quarter.
  using Key = std::pair<Hash, int>;
  struct Sample {
    Bytes size = 0;
    Bytes estimate = 0;   // tells calls of one size and different shapes apart
    Bytes growth = 0;     // to its highest
    Bytes transient = 0;  // the part of that which was gone at its end
  };
  struct History {
    Sample last;
    Sample before;
    bool watched = false;
  };

  static Key key_of(const Operation& operation, Bytes size);
  Scratch predict(const Operation& operation, Bytes size) const;

  std::vector<Running> running_;
  std::map<Key, History> histories_;
};

}  // namespace ebbtide
