// The calling thread and its OpenMP workers, which together run a CPU kernel.
#pragma once

#include <cfenv>
#include <memory>
#include <vector>

namespace ebbtide {

// How many they are, and how each rounds and treats denormals. A worker keeps the mode that its
// parent had when it was started, so they may differ.
class ThreadTeam {
 public:
  static std::shared_ptr<const ThreadTeam> current();

  // Makes the calling thread's team like this one. No other thread is affected.
  void apply() const;
  bool operator==(const ThreadTeam& other) const { return modes_ == other.modes_; }

 private:
  struct Mode {
    static Mode current();
    bool operator==(const Mode& other) const {
      return flushes == other.flushes && rounding == other.rounding;
    }

    bool flushes = false;
    int rounding = FE_TONEAREST;
    std::fenv_t environment{};
  };

  std::vector<Mode> modes_;  // the caller's first
};

}  // namespace ebbtide
