#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include "cpu/scratch_estimates.h"
#include "replay/repeatable.h"
#include "rows/row_traits.h"

namespace ebbtide {

// What an operator's schema and name say about its use of memory.
//
// A storage that was not loaded is read through the spill file's mapping, or rebuilt at the fault,
// and an undeclared write trips the guard on a clean copy. But a recipe's input that changes unseen
// spoils its replay, which then raises: so `writes` errs on the side of true. On an accelerator
// nothing catches an undeclared write, so the built-in ones are listed.
struct OperatorTraits {
  explicit OperatorTraits(const c10::OperatorHandle& op);

  struct Argument {
    int index;
    bool writes;
    bool declared_written;
  };

  OperatorInfo info;
  int argument_count;
  int result_count;
  std::vector<Argument> data_arguments;  // those that may hold tensors whose bytes it uses
  bool attaches_storage = false;         // turns a bare storage into a tensor
  bool uses_rng = false;                 // random numbers
  bool writes = false;                   // any argument
  // On the CPU it is a loop of ordinary operators, which need room only one at a time.
  bool loops = false;
  std::optional<Repeatable> repeatable;
  std::optional<RowTraits> rows;
  bool picks_rows = false;
  ScratchEstimator scratch = nullptr;

  // These matter on an accelerator.
  bool declares_writes = false;  // it is not built in, but its schema is worth a proof
  bool oom_changes_algorithm =
      false;                // its library answers a shortage of memory with another algorithm
  bool multiplies = false;  // matrices
  bool in_place_elementwise = false;
  bool splits = false;             // each index of its lists is independent
  bool fused = false;              // an optimizer's whole step
  bool returns_a_value = false;    // to the host, as `item` does
  int non_blocking_argument = -1;  // of a copy
  int size_argument = -1;
  int scalars_argument = -1;      // one for each index of its lists
  const char* disowns = nullptr;  // why its storages can never move again
};

bool takes_tensors(const c10::FunctionSchema& schema);
// False for operators that touch no bytes, or only through other operators.
bool needs_hook(const c10::OperatorHandle& op);

}  // namespace ebbtide
