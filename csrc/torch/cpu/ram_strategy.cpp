#include "cpu/ram_strategy.h"

#include "cpu/row_picks.h"
#include "dispatch/list_parts.h"
#include "engine_registry.h"

namespace ebbtide {
namespace {

// On the CPU these kernels loop over their lists, so small parts cost nothing.
constexpr Bytes kLargestPart = 8 * kMiB;

void collect_within(const c10::IValue& value, bool writes, Operands& operands) {
  if (value.isTensor()) {
    collect_in_ram(value.toTensor(), writes, operands);
  } else if (value.isList()) {
    for (const c10::IValue& item : value.toListRef()) collect_within(item, writes, operands);
  }
}

class BoxedRamStrategy {
 public:
  BoxedRamStrategy(const OperatorTraits& traits, c10::Stack& stack, RunKernel run)
      : traits_(traits), stack_(stack), run_(run) {}

  void load(Call& call, bool /*outermost*/) const {
    const c10::ArrayRef<c10::IValue> arguments = torch::jit::last(stack_, traits_.argument_count);
    Operands operands;
    for (const auto& [index, writes, declared] : traits_.data_arguments) {
      collect_within(arguments[index], writes, operands);
    }
    if (traits_.scratch != nullptr) expect_scratch(call.operation(), traits_.scratch, arguments);
    load_in_ram(call, operands);
  }

  void run(Call& /*call*/, bool outermost) {
    records_ = outermost && may_record(traits_, cpu_engine());
    if (records_) arguments_ = torch::jit::last(stack_, traits_.argument_count).vec();
    if (outermost && traits_.uses_rng) rng_use_.emplace();
    if (rng_use_ && records_) rng_use_->save_generator(traits_, arguments_);
    const auto run_part = [&](c10::Stack& part) { intercept_in_ram(traits_, part, run_); };
    if (!traits_.picks_rows || !try_pick_in_parts(stack_, traits_.argument_count, run_part)) {
      run_(stack_);
    }
  }

  void collect(const Call& call, Operands& results) const {
    if (!may_have_large_results(traits_, call)) return;
    for (const c10::IValue& value : torch::jit::last(stack_, traits_.result_count)) {
      collect_within(value, true, results);
    }
  }

  std::optional<Recording> capture(const Operands& results) {
    if (!records_) return std::nullopt;
    return ebbtide::capture(traits_, std::move(arguments_), results,
                            rng_use_ ? &*rng_use_ : nullptr);
  }

 private:
  const OperatorTraits& traits_;
  c10::Stack& stack_;
  const RunKernel run_;
  bool records_ = false;
  c10::Stack arguments_;
  std::optional<RngUse> rng_use_;
};

}  // namespace

void load_large_in_ram(Call& call, const Operands& arguments) {
  call.in_ram([&](Operation& operation) { cpu_engine().use(operation, arguments); });
}

void intercept_in_ram(const OperatorTraits& traits, c10::Stack& stack, RunKernel run) {
  if (!cpu_engine().has_work() || traits.loops) return run(stack);
  const auto run_part = [&](c10::Stack& part) { intercept_in_ram(traits, part, run); };
  if (traits.splits && !Call::any_on_accelerator() &&
      run_in_parts(traits, stack, kLargestPart, run_part)) {
    return;
  }
  BoxedRamStrategy strategy(traits, stack, run);
  intercept(cpu_engine(), traits.info, strategy);
}

}  // namespace ebbtide
