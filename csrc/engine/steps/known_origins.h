#pragma once

#include <optional>
#include <vector>

#include "engine/steps/step_timeline.h"

namespace ebbtide {

// Where the operators of earlier steps came from. Finding that out takes longer than a small
// operator, so a step reuses it for as long as it runs the same operators. Not thread-safe.
class KnownOrigins {
 public:
  // `prefix` stands for all operators up to this one.
  std::optional<Origin> find(OpIndex op, Hash prefix) {
    if (op >= std::ssize(known_) || known_[op].prefix != prefix) return std::nullopt;
    reused_ = op;
    return known_[op].origin;
  }

  // Returns it as it is to be recorded.
  Origin add(OpIndex op, Hash prefix, Origin origin) {
    // A step may part from the known ones in the middle of a model's call.
    if (reused_ && *reused_ + 1 == op && known_[*reused_].origin.model == origin.model) {
      same_call_ = {origin.call, known_[*reused_].origin.call};
    }
    if (origin.call == same_call_.first) origin.call = same_call_.second;
    known_.resize(op);
    known_.push_back({prefix, origin});
    reused_.reset();
    return origin;
  }

 private:
  struct Known {
    Hash prefix = 0;
    Origin origin;
  };

  std::vector<Known> known_;
  std::optional<OpIndex> reused_;
  std::pair<std::int64_t, std::int64_t> same_call_{-1, -1};
};

}  // namespace ebbtide
