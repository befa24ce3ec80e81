#include "dispatch/typed_hooks.h"

#include <ATen/ops/_local_scalar_dense_ops.h>
#include <ATen/ops/_softmax_ops.h>
#include <ATen/ops/_to_copy_ops.h>
#include <ATen/ops/add_ops.h>
#include <ATen/ops/addcmul_ops.h>
#include <ATen/ops/addmm_ops.h>
#include <ATen/ops/clone_ops.h>
#include <ATen/ops/copy_ops.h>
#include <ATen/ops/empty_like_ops.h>
#include <ATen/ops/empty_ops.h>
#include <ATen/ops/empty_strided_ops.h>
#include <ATen/ops/mul_ops.h>
#include <ATen/ops/relu_ops.h>
#include <ATen/ops/resize_ops.h>
#include <ATen/ops/sum_ops.h>
#include <ATen/ops/where_ops.h>
#include <ATen/ops/zeros_ops.h>

#include <algorithm>

#include "cpu/ram_strategy.h"
#include "dispatch/boxed_hook.h"
#include "dispatch/operator_hook.h"
#include "dispatch/usage_watch.h"
#include "engine_registry.h"
#include "rows/in_blocks.h"

namespace ebbtide {
namespace {

template <typename Value>
void collect_if_tensor(const Value& value, bool writes, Operands& operands) {
  if constexpr (std::is_same_v<Value, at::Tensor>) collect_in_ram(value, writes, operands);
}

template <typename Value>
bool is_large(const Value& value, Bytes smallest) {
  if constexpr (std::is_same_v<Value, at::Tensor>) return is_worth_slicing(value, smallest);
  // The sizes of zeros, which are deferred only there.
  return std::is_same_v<Value, c10::SymIntArrayRef> && in_backward_pass();
}

template <typename Signature>
class TypedHook;

template <typename Result, typename... Arguments>
class TypedHook<Result(Arguments...)> final : public c10::OperatorKernel {
 public:
  TypedHook(const c10::OperatorHandle& op, const OperatorTraits& traits,
            const c10::KernelFunction* displaced, BoxedHook& boxed)
      : op_(op.typed<Result(Arguments...)>()), traits_(traits), boxed_(boxed) {
    if (displaced != nullptr) displaced_ = *displaced;
    for (const auto& [index, writes, declared] : traits.data_arguments) writes_[index] = writes;
  }

  Result operator()(c10::DispatchKeySet keys, Arguments... arguments) {
    if ((EngineRegistry::accelerators_have_work() || usage_matters(keys, arguments...)) &&
        !EngineWork::active()) {
      return run_boxed(keys, arguments...);
    }
    if (!cpu_engine().has_work()) return run(keys, std::forward<Arguments>(arguments)...);
    if (traits_.rows) {
      const Bytes smallest = smallest_sliced_on(cpu_engine());
      if ((is_large(arguments, smallest) || ...) && !Call::any())
        return run_boxed(keys, arguments...);
    }
    hook_new_operators();
    Strategy strategy{*this, keys, {arguments...}};
    intercept(cpu_engine(), traits_.info, strategy);
    return std::move(*strategy.result);  // NOLINT(bugprone-unchecked-optional-access): it has run
  }

 private:
  struct Strategy {
    using Kept =
        std::conditional_t<std::is_reference_v<Result>,
                           std::reference_wrapper<std::remove_reference_t<Result>>, Result>;

    void load(Call& call, bool /*outermost*/) const {
      Operands operands;
      const auto collect_each = [&](const auto&... each) {
        std::size_t i = 0;
        (collect_if_tensor(each, hook.writes_[i++], operands), ...);
      };
      if (!hook.traits_.data_arguments.empty()) std::apply(collect_each, arguments);
      load_in_ram(call, operands);
    }
    void run(Call& /*call*/, bool /*outermost*/) {
      result.emplace(
          std::apply([&](auto&... each) -> Result { return hook.run(keys, each...); }, arguments));
    }
    void collect(const Call& call, Operands& results) const {
      if (!may_have_large_results(hook.traits_, call)) return;
      collect_if_tensor<std::remove_cvref_t<Result>>(*result, true, results);
    }
    std::optional<Recording> capture(const Operands& results) const {
      if (!may_record(hook.traits_, cpu_engine())) return std::nullopt;
      const auto box = [](const auto&... each) { return c10::Stack{c10::IValue(each)...}; };
      return ebbtide::capture(hook.traits_, std::apply(box, arguments), results, nullptr);
    }

    const TypedHook& hook;
    c10::DispatchKeySet keys;
    std::tuple<Arguments&...> arguments;
    std::optional<Kept> result{};
  };

  // A retry needs the arguments again, and an accelerator's kernels hide the cost of boxing them.
  Result run_boxed(c10::DispatchKeySet keys, const Arguments&... arguments) {
    c10::Stack stack{c10::IValue(arguments)...};
    boxed_(op_, keys, &stack);
    if constexpr (std::is_reference_v<Result>) {
      return std::get<0>(std::tie(arguments...));
    } else {
      return std::move(stack.back()).template to<Result>();
    }
  }

  Result run(c10::DispatchKeySet keys, Arguments... arguments) const {
    if (!displaced_.isValid()) {
      return op_.redispatch(keys & kKeysBelowHook, std::forward<Arguments>(arguments)...);
    }
    return displaced_.call<Result, Arguments...>(op_, keys, std::forward<Arguments>(arguments)...);
  }

  c10::TypedOperatorHandle<Result(Arguments...)> op_;
  const OperatorTraits& traits_;
  BoxedHook& boxed_;
  c10::KernelFunction displaced_;
  std::array<bool, sizeof...(Arguments)> writes_{};
};

bool same_types(const std::vector<c10::Argument>& ours, const std::vector<c10::Argument>& theirs) {
  return std::ranges::equal(ours, theirs, [](const c10::Argument& a, const c10::Argument& b) {
    return *a.real_type() == *b.real_type() && a.is_out() == b.is_out() &&
           (a.alias_info() == nullptr) == (b.alias_info() == nullptr);
  });
}

template <typename Example>
bool try_like(const c10::OperatorHandle& op, const OperatorTraits& traits,
              const c10::KernelFunction* displaced, BoxedHook& boxed,
              std::optional<c10::KernelFunction>& hook) {
  static const c10::OperatorHandle example =
      c10::Dispatcher::singleton().findSchemaOrThrow(Example::name, Example::overload_name);
  if (!same_types(op.schema().arguments(), example.schema().arguments()) ||
      !same_types(op.schema().returns(), example.schema().returns())) {
    return false;
  }
  using Hook = TypedHook<typename Example::schema>;
  try {
    hook = c10::KernelFunction::makeFromUnboxedFunctor<false, Hook>(
        std::make_unique<Hook>(op, traits, displaced, boxed));
  } catch (const c10::Error&) {
    // The dispatcher says that its C++ signature differs, although its schema does not.
  }
  return hook.has_value();
}

template <typename... Examples>
std::optional<c10::KernelFunction> like_any(const c10::OperatorHandle& op,
                                            const OperatorTraits& traits,
                                            const c10::KernelFunction* displaced,
                                            BoxedHook& boxed) {
  std::optional<c10::KernelFunction> hook;
  (try_like<Examples>(op, traits, displaced, boxed, hook) || ...);
  return hook;
}

}  // namespace

std::optional<c10::KernelFunction> make_typed_hook(const c10::OperatorHandle& op,
                                                   const OperatorTraits& traits,
                                                   const c10::KernelFunction* displaced,
                                                   BoxedHook& boxed) {
  if (!traits.info.builtin || traits.uses_rng) return std::nullopt;
  // Each stands for all operators with its signature.
  using namespace at::_ops;
  return like_any<relu, relu_, mul_Tensor, mul__Tensor, mul_Scalar, mul__Scalar, add_Tensor,
                  add__Tensor, addmm, addcmul_, where_self, sum, sum_dim_IntList, _softmax,
                  at::_ops::clone, copy_, _to_copy, _local_scalar_dense, empty_memory_format,
                  empty_strided, empty_like, zeros, resize_>(op, traits, displaced, boxed);
}

}  // namespace ebbtide
