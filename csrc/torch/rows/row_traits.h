// The operators that can run in blocks of rows: each row of the result depends on one row of each
// argument, and on nothing about the other rows.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include "engine/operation.h"

namespace ebbtide {

struct RowTraits {
  enum class Kind {
    kPointwise,
    kSoftmax,    // or its backward pass, along the last dimension
    kReduction,  // of the last dimension
    kIndexed,    // a gather or a scatter along the last dimension
    kLoss,       // nll_loss
    kLossBackward,
    // These only put their arguments' elements in place, among zeros.
    kJoin,  // cat and stack
    kPad,   // the gradient of a slice or a select
    kZeros,
  };

  c10::OperatorHandle op;
  OperatorInfo info;    // of a chain that ends in it
  Hash whole_kind = 0;  // that of its own OperatorInfo
  Kind kind = Kind::kPointwise;
  bool in_place = false;
  bool copies = false;  // its result has a dense argument's strides
  // Its vector and scalar code agree on the CPU, since each rounds just once.
  bool rounds_once = false;
  bool adds_dimension = false;  // stack and select_backward

  bool only_places() const { return kind >= Kind::kJoin; }
  int argument(std::string_view name) const {
    return op.schema().argumentIndexWithName(name).value_or(-1);
  }
};

std::optional<RowTraits> as_row_wise(const c10::OperatorHandle& op, const OperatorInfo& whole);

}  // namespace ebbtide
