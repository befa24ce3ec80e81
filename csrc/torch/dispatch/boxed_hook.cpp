#include "dispatch/boxed_hook.h"

#include "accelerator.h"
#include "cpu/row_picks.h"
#include "device/device_hook.h"
#include "dispatch/interceptor.h"
#include "dispatch/list_parts.h"
#include "dispatch/operator_hook.h"
#include "dispatch/usage_watch.h"
#include "replay/generators.h"

namespace ebbtide {
namespace {

// On the CPU these kernels loop over their lists, so small parts cost nothing.
constexpr Bytes kLargestPart = 8 * kMiB;

void collect_within(const c10::IValue& value, bool writes, Operands& operands) {
  if (value.isTensor()) {
    collect(value.toTensor(), writes, operands);
  } else if (value.isList()) {
    for (const c10::IValue& item : value.toListRef()) collect_within(item, writes, operands);
  }
}

}  // namespace

void BoxedHook::operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                           c10::Stack* stack) {
  if (watch_usage(*traits_, *stack, [&] { (*this)(op, keys, stack); })) return;
  if (!Accelerator::has_work()) return intercept_in_ram(op, keys, stack);
  if (!EngineWork::active()) hook_new_operators();
  intercept_on_device(*traits_, *stack,
                      [&](c10::Stack& part) { intercept_in_ram(op, keys, &part); });
}

void BoxedHook::intercept_in_ram(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                                 c10::Stack* stack) {
  if (!runtime().has_work()) return run(op, keys, stack);
  hook_new_operators();  // first, since this one may have been defined again
  const OperatorTraits& traits = *traits_;
  if (traits.loops) return run(op, keys, stack);
  const auto run_part = [&](c10::Stack& part) { intercept_in_ram(op, keys, &part); };
  if (traits.splits && current_device_operation == nullptr &&
      run_in_parts(traits, *stack, kLargestPart, run_part))
    return;
  Interception interception(traits);
  try {
    Operands operands;
    const auto first = stack->end() - traits.argument_count;
    for (const auto& [index, writes] : traits.data_arguments) {
      collect_within(first[index], writes, operands);
    }
    if (traits.scratch != nullptr)
      expect_scratch(traits.scratch, c10::ArrayRef(&*first, traits.argument_count));
    Interception::use(operands);
    const bool records = interception.may_record();
    c10::Stack arguments = records ? c10::Stack(first, stack->end()) : c10::Stack();
    std::optional<RngUse> rng_use;
    if (traits.uses_rng && interception.outermost()) rng_use.emplace();
    if (rng_use && records) rng_use->save_generator(traits, arguments);
    if (!traits.picks_rows || !try_pick_in_parts(*stack, traits.argument_count, run_part)) {
      run(op, keys, stack);
    }
    operands.clear();
    if (interception.wants_results()) {
      for (auto value = stack->end() - traits.result_count; value != stack->end(); ++value) {
        collect_within(*value, true, operands);
      }
    }
    if (!records) return interception.finish(operands);
    interception.finish_recorded(operands, std::move(arguments), rng_use ? &*rng_use : nullptr);
  } catch (...) {
    interception.fail();
  }
}

void BoxedHook::run(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                    c10::Stack* stack) const {
  if (displaced_ && !redefined_) return displaced_->callBoxed(op, keys, stack);
  op.redispatchBoxed(keys & kKeysBelowHook, stack);
}

}  // namespace ebbtide
