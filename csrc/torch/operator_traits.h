#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include "runtime/operation.h"

namespace ebbtide {

// What an operator's schema and name say about its use of memory.
//
// A mistake here costs time, never correctness: a storage that was not loaded is read through the
// spill file's mapping, and an undeclared write trips the guard on a clean copy.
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
};

// False for operators that touch no bytes, or only through other operators.
bool needs_hook(const c10::OperatorHandle& op);

}  // namespace ebbtide
