#pragma once

#include <set>
#include <string>
#include <unordered_map>

#include "trace/trace.h"

namespace ebbtide {

// What has been tried on this machine: that a kernel gives the same bits when it runs again, and
// when it runs in blocks of rows. The engine relies on neither until it has seen it.
//
// A signature stands for one of those two claims, an operator, and a kind of arguments. Not
// thread-safe: the engine's lock covers it.
class Prover {
 public:
  enum class Verdict { kUntried, kProved, kFailed };

  Verdict verdict(Hash signature) const {
    const auto claim = claims_.find(signature);
    if (claim == claims_.end()) return Verdict::kUntried;
    return claim->second.holds ? Verdict::kProved : Verdict::kFailed;
  }

  void note(Hash signature, std::string_view operator_name, bool holds) {
    if (verdict(signature) != Verdict::kFailed) claims_[signature].holds = holds;
    if (!holds) note_unproved(operator_name);
  }
  void note_unproved(std::string_view operator_name) { unproved_.emplace(operator_name); }

  // Call for each use of a proved claim. Returns whether to check this one against a sample.
  bool is_check_due(Hash signature) { return claims_[signature].uses++ % kUsesPerCheck == 0; }

  const std::set<std::string>& unproved() const { return unproved_; }

 private:
  static constexpr int kUsesPerCheck = 16;

  struct Claim {
    bool holds = true;
    std::int64_t uses = 0;
  };

  std::unordered_map<Hash, Claim> claims_;
  std::set<std::string> unproved_;
};

}  // namespace ebbtide
