#pragma once

#include <utility>

namespace ebbtide::sim {

// Marks the time that torch's CUDA code for one operator runs on this thread. A kernel's arguments
// are opaque, so its launch is only counted. The scope's owner then does the operator's work.
class OperatorScope {
 public:
  // If it is `whole`, its copies, fills and nested operators are only counted too.
  explicit OperatorScope(bool whole) : whole_(whole), outer_(std::exchange(innermost(), this)) {}
  OperatorScope(const OperatorScope&) = delete;
  OperatorScope& operator=(const OperatorScope&) = delete;
  ~OperatorScope() { innermost() = outer_; }

  // Null outside any.
  static OperatorScope*& innermost();
  static bool inside_whole() { return innermost() != nullptr && innermost()->whole_; }

  int launches = 0;

 private:
  bool whole_;
  OperatorScope* outer_;
};

}  // namespace ebbtide::sim
