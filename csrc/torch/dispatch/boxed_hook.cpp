#include "dispatch/boxed_hook.h"

#include "cpu/ram_strategy.h"
#include "device/device_strategy.h"
#include "dispatch/operator_hook.h"
#include "dispatch/usage_watch.h"
#include "engine_registry.h"
#include "rows/in_blocks.h"

namespace ebbtide {

void BoxedHook::operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                           c10::Stack* stack) {
  if (watch_usage(*traits_, *stack, [&] { (*this)(op, keys, stack); })) return;
  const bool on_accelerators = EngineRegistry::accelerators_have_work() && !EngineWork::active();
  if (!on_accelerators && !cpu_engine().has_work()) return run(op, keys, stack);

  hook_new_operators();  // first, since this one may have been defined again
  const OperatorTraits& traits = *traits_;
  if (traits.rows && try_in_blocks(*traits.rows, *stack)) return;
  const auto in_ram = [&](c10::Stack& part) {
    intercept_in_ram(traits, part, [&](c10::Stack& arguments) { run(op, keys, &arguments); });
  };
  on_accelerators ? intercept_on_accelerators(traits, *stack, in_ram) : in_ram(*stack);
}

void BoxedHook::run(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                    c10::Stack* stack) const {
  if (displaced_ && !redefined_) return displaced_->callBoxed(op, keys, stack);
  op.redispatchBoxed(keys & kKeysBelowHook, stack);
}

}  // namespace ebbtide
