#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include "repeatable.h"

namespace ebbtide {

// What an operator's schema and name say about its use of memory.
//
// A storage that was not loaded is read through the spill file's mapping, or rebuilt at the fault,
// and an undeclared write trips the guard on a clean copy. But a recipe's input that changes unseen
// spoils its replay, which then raises: so `writes` errs on the side of true.
struct OperatorTraits {
  explicit OperatorTraits(const c10::OperatorHandle& op);

  struct Argument {
    int index;
    bool writes;
  };

  OperatorInfo info;
  int argument_count;
  int result_count;
  std::vector<Argument> data_arguments;  // those that may hold tensors whose bytes it uses
  bool attaches_storage = false;         // turns a bare storage into a tensor
  bool draws = false;                    // random numbers
  std::optional<Repeatable> repeatable;
};

// False for operators that touch no bytes, or only through other operators.
bool needs_hook(const c10::OperatorHandle& op);

}  // namespace ebbtide
