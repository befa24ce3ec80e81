// What the CPU kernels of some operators take from malloc, where torch's allocator does not see it.
#pragma once

#include <ATen/core/function_schema.h>
#include <ATen/core/ivalue.h>

#include "engine/operation.h"

namespace ebbtide {

using ScratchEstimator = Scratch (*)(c10::ArrayRef<c10::IValue> arguments);

// Null for an operator that has none.
ScratchEstimator scratch_estimator(const c10::FunctionSchema& schema);

// Adds the estimate to the thread's current operation, if the first argument is a plain CPU tensor.
void expect_scratch(Operation& operation, ScratchEstimator estimator,
                    c10::ArrayRef<c10::IValue> arguments);

}  // namespace ebbtide
