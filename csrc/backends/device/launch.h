#pragma once

#include <functional>
#include <vector>

#include "trace/trace.h"

namespace ebbtide {

// One run of an operator's kernel.
struct Launch {
  // What running out of memory does to it.
  enum class Risk {
    kNone,              // it throws NoRoom and can be run again
    kChangesArguments,  // it throws, but may have changed an argument by then
    kChangesAlgorithm,  // it may carry on with another algorithm, and so give other bits
  };
  using Sizes = std::vector<std::int64_t>;

  Hash signature = 0;  // of the operator and all that decides its sizes
  Hash family = 0;     // the same, without `sizes`
  Sizes sizes{};       // of its tensors, and its whole numbers
  Risk risk = Risk::kNone;
  Bytes touched = 0;      // by its arguments
  Bytes guess = 0;        // at what it allocates, if nothing like it has run
  bool is_block = false;  // one of a chain's, whose `guess` is better than what it allocates in all
  std::function<void()> kernel;
};

}  // namespace ebbtide
