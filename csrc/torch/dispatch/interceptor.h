#pragma once

#include <c10/core/DispatchKeySet.h>
#include <c10/util/SmallVector.h>

#include "dispatch/call.h"
#include "dispatch/operator_traits.h"
#include "replay/capture.h"

namespace ebbtide {

inline constexpr c10::DispatchKey kHookKey = c10::DispatchKey::BackendSelect;
inline constexpr c10::DispatchKeySet kKeysBelowHook(c10::DispatchKeySet::FULL_AFTER, kHookKey);

using Operands = c10::SmallVector<Operand, 8>;
using RunKernel = c10::function_ref<void(c10::Stack&)>;

// Whether the operator may get a recipe, so that its strategy must keep its arguments.
inline bool may_record(const OperatorTraits& traits, const Engine& engine) {
  return traits.repeatable && engine.recomputes() && in_forward_pass();
}

// Ends the scope, and throws the operator's error, if it has one, as Python should see it.
void finish_operator(OpScope& scope, const Call& call, const Operands& results,
                     std::optional<Recording>& recording, const std::exception_ptr& failure);

// What every hook does around its operator, on any device. An operator that another one called only
// adds to its caller's storages. With no large storage in sight, none of this reaches RAM's engine.
//
// The strategy knows the device and the form of the arguments:
//
//   load(call, outermost)   pins and loads the large arguments
//   run(call, outermost)    calls the kernel: directly in RAM, and with retries on an accelerator
//   collect(call, results)  finds the large results
//   capture(results)        returns a Recording, if the operator can be replayed
template <typename Strategy>
void intercept(Engine& engine, const OperatorInfo& info, Strategy& strategy) {
  if (Call* outer = Call::current(engine)) {
    strategy.load(*outer, false);
    return strategy.run(*outer, false);
  }

  OpScope scope(engine, info);
  Call call(engine, scope.operation());
  Operands results;
  std::optional<Recording> recording;
  std::exception_ptr failure;
  try {
    strategy.load(call, true);
    strategy.run(call, true);
    strategy.collect(call, results);
    if (!results.empty()) recording = strategy.capture(results);
  } catch (...) {
    failure = std::current_exception();
  }
  call.leave();
  if (scope.operation().begun || !results.empty() || failure || call.has_failed()) {
    finish_operator(scope, call, results, recording, failure);
  }
}

}  // namespace ebbtide
