// Every operator that computes is one kernel of the device, whose work the CPU's kernel does.
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/native/transformers/attention.h>
#include <ATen/ops/_fused_sdp_choice_cpu_dispatch.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/zeros_like.h>
#include <torch/library.h>

#include "simulator/torch/flops.h"
#include "simulator/torch/generator.h"
#include "simulator/torch/launch.h"
#include "simulator/torch/rms_norm.h"

namespace ebbtide::sim {
namespace {

bool is_one_of(std::string_view name, std::initializer_list<std::string_view> names) {
  return std::find(names.begin(), names.end(), name) != names.end();
}

// Replaces each defined tensor in the value. A list is copied, since the caller may share it.
void map_tensors(c10::IValue& value, c10::function_ref<at::Tensor(const at::Tensor&)> map) {
  if (value.isTensor()) {
    if (value.toTensor().defined()) value = map(value.toTensor());
  } else if (value.isTensorList() || value.isOptionalTensorList()) {
    c10::impl::GenericList list(value.toList().elementType());
    list.reserve(value.toListRef().size());
    for (c10::IValue item : value.toListRef()) {
      map_tensors(item, map);
      list.push_back(std::move(item));
    }
    value = list;
  }
}

void call_by_name(const char* name, c10::Stack& stack) {
  c10::Dispatcher::singleton().findSchemaOrThrow(name, "").callBoxed(stack);
}

// The CPU's kernel takes no generator, and would draw from the CPU's.
void drop_out(c10::Stack& stack) {
  const at::Tensor input = stack[0].toTensor();
  const double keep = stack[2].isNone() || stack[2].toBool() ? 1 - stack[1].toDouble() : 1;
  const at::Tensor mask = at::empty_like(input, at::kBool);
  const at::Generator generator = draw_from(std::nullopt);
  if (input.is_meta()) {
    stack = {at::empty_like(input), mask};
    return;
  }
  mask.bernoulli_(keep, generator);
  stack = {input.mul(mask).mul_(keep == 0 ? 0 : 1 / keep), mask};
}

class DeviceKernel final : public c10::OperatorKernel {
 public:
  explicit DeviceKernel(const c10::OperatorHandle& op);
  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys, c10::Stack* stack) const;

 private:
  enum class Kind {
    kPlain,
    kForeach,
    kDropout,
    kConvolution,
    kConvolutionBackward,
    kRmsNorm,
    kRmsNormBackward
  };
  struct Argument {
    Launch::Use use;
    bool is_generator;
    bool may_be_on_host;
  };

  static bool lists_host_tensors(Values arguments);
  c10::Stack alias_arguments(Launch& launch, Values arguments) const;
  void compute(const c10::OperatorHandle& op, const Launch& launch, c10::Stack& stack) const;
  static void take_workspace(Launch& launch, Values arguments, Values results);

  std::string name_;
  std::vector<Argument> arguments_;
  Kind kind_ = Kind::kPlain;
  CountFlops count_flops_;
  bool in_place_;
  bool gathers_;
  bool synchronizes_;
};

DeviceKernel::DeviceKernel(const c10::OperatorHandle& op)
    : name_(op.operator_name().name), count_flops_(flop_counter(name_)) {
  if (name_.starts_with("aten::_foreach_")) kind_ = Kind::kForeach;
  if (name_ == "aten::native_dropout") kind_ = Kind::kDropout;
  if (name_ == "aten::convolution_overrideable") kind_ = Kind::kConvolution;
  if (name_ == "aten::convolution_backward_overrideable") kind_ = Kind::kConvolutionBackward;
  if (name_ == "aten::_fused_rms_norm") kind_ = Kind::kRmsNorm;
  if (name_ == "aten::_fused_rms_norm_backward") kind_ = Kind::kRmsNormBackward;
  gathers_ = is_one_of(
      name_, {"aten::index_select", "aten::index", "aten::gather", "aten::nll_loss_forward"});
  synchronizes_ = op.hasTag(at::Tag::data_dependent_output) ||
                  (op.hasTag(at::Tag::dynamic_output_shape) && name_ != "aten::index");

  const bool fills = is_one_of(
      name_, {"aten::fill_", "aten::zero_", "aten::_foreach_zero_", "aten::_foreach_copy_"});
  // Its schema does not say that it updates the running statistics.
  const bool hides_writes = name_ == "aten::native_batch_norm";
  for (const c10::Argument& argument : op.schema().arguments()) {
    const bool written = (argument.alias_info() != nullptr && argument.alias_info()->isWrite()) ||
                         (hides_writes && argument.name().starts_with("running_"));
    const auto write = fills || argument.is_out() ? Launch::Use::kOverwrite : Launch::Use::kUpdate;
    arguments_.push_back({written ? write : Launch::Use::kRead, argument.name() == "generator",
                          is_one_of(argument.name(), {"indices", "scalars", "lengths"})});
  }
  in_place_ = name_.ends_with('_') && !arguments_.empty() &&
              arguments_[0].use != Launch::Use::kRead && op.schema().returns().size() <= 1 &&
              !op.hasTag(at::Tag::inplace_view);
}

void DeviceKernel::operator()(const c10::OperatorHandle& op, c10::DispatchKeySet /*keys*/,
                              c10::Stack* stack) const {
  const Values arguments = torch::jit::last(*stack, arguments_.size());
  if (kind_ == Kind::kForeach && lists_host_tensors(arguments)) {
    // As on CUDA: the loop of single operators.
    return op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), stack);
  }
  Launch launch(name_);
  c10::Stack results = alias_arguments(launch, arguments);
  try {
    launch.compute([&] { compute(op, launch, results); });
  } catch (...) {
    // A race may be why the kernel failed.
    launch.finish();
    throw;
  }
  const bool wrote_arguments = launch.has_written();
  try {
    launch.resize_outputs();
    for (c10::IValue& result : results) {
      map_tensors(result, [&](const at::Tensor& tensor) { return launch.adopt(tensor); });
    }
  } catch (...) {
    // Out of memory, perhaps with the arguments already changed.
    if (wrote_arguments) launch.finish();
    throw;
  }
  if (kind_ == Kind::kConvolution || kind_ == Kind::kConvolutionBackward) {
    take_workspace(launch, arguments, results);
  }
  launch.finish(count_flops_ != nullptr ? count_flops_(arguments, results) : 0, gathers_);
  if (synchronizes_) device().synchronize(current_stream());
  torch::jit::drop(*stack, arguments_.size());
  std::move(results.begin(), results.end(), std::back_inserter(*stack));
}

bool DeviceKernel::lists_host_tensors(Values arguments) {
  for (const c10::IValue& argument : arguments) {
    if (!argument.isTensorList()) continue;
    for (const c10::IValue& item : argument.toListRef()) {
      if (item.toTensor().is_cpu()) return true;
    }
  }
  return false;
}

c10::Stack DeviceKernel::alias_arguments(Launch& launch, Values arguments) const {
  c10::Stack aliases(arguments.begin(), arguments.end());
  for (const bool written : {true, false}) {
    for (size_t index = 0; index < aliases.size(); ++index) {
      const Argument& argument = arguments_[index];
      if ((argument.use != Launch::Use::kRead) != written) continue;
      c10::IValue& value = aliases[index];
      map_tensors(value, [&](const at::Tensor& tensor) {
        if (tensor.is_privateuseone()) return launch.alias(tensor, argument.use);
        TORCH_CHECK(!written && (tensor.dim() == 0 || argument.may_be_on_host),
                    "Expected all tensors to be on the same device, but ", name_,
                    " got both sim:0 and ", tensor.device());
        return tensor;
      });
      if (value.isDevice()) value = launch.host_device();
      if (!argument.is_generator) continue;
      const at::Generator drawn = draw_from(value.toOptional<at::Generator>());
      value = launch.hollow() ? c10::IValue() : c10::IValue(drawn);
    }
  }
  return aliases;
}

void DeviceKernel::compute(const c10::OperatorHandle& op, const Launch& launch,
                           c10::Stack& stack) const {
  if (launch.hollow() && in_place_) return stack.resize(op.schema().returns().size());
  switch (kind_) {
    case Kind::kDropout:
      return drop_out(stack);
    case Kind::kRmsNorm:
      return rms_norm(stack);
    case Kind::kRmsNormBackward:
      return rms_norm_backward(stack);
    case Kind::kConvolution:
      return call_by_name("aten::convolution", stack);
    case Kind::kConvolutionBackward: {
      const std::vector<int64_t> bias_sizes{stack[0].toTensor().size(1)};
      stack.insert(stack.begin() + 3, bias_sizes);
      return call_by_name("aten::convolution_backward", stack);
    }
    default:
      op.callBoxed(stack);
  }
}

// Like cuDNN, a convolution with no room for its workspace says nothing, and rounds differently.
void DeviceKernel::take_workspace(Launch& launch, Values arguments, Values results) {
  if (launch.try_workspace(arguments[0].toTensor().nbytes())) return;
  ++workspace_failures;
  if (launch.hollow()) return;
  for (const c10::IValue& result : results) {
    if (!result.isTensor() || !result.toTensor().defined()) continue;
    const at::Tensor& tensor = result.toTensor();
    if (!tensor.is_floating_point()) continue;
    const at::Tensor alias = launch.alias(tensor, Launch::Use::kUpdate);
    launch.compute([&] { alias.nextafter_(at::zeros_like(alias)); });
  }
}

void run_unlisted(const c10::OperatorHandle& op, c10::DispatchKeySet keys, c10::Stack* stack) {
  DeviceKernel{op}(op, keys, stack);
}

// Without a kernel of its own, an operator with a composite one would be split into several.
bool needs_kernel(const c10::OperatorHandle& op) {
  const c10::OperatorName& name = op.operator_name();
  if (!name.name.starts_with("aten::") || op.hasKernelForDispatchKey(kDispatchKey)) return false;
  if (name.name.starts_with("aten::_foreach_")) return !name.overload_name.ends_with("out");
  if (is_one_of(name.name,
                {"aten::convolution_overrideable", "aten::convolution_backward_overrideable",
                 "aten::_fused_rms_norm", "aten::_fused_rms_norm_backward"})) {
    return name.overload_name.empty();
  }
  return op.hasKernelForDispatchKey(c10::DispatchKey::CPU);
}

}  // namespace

void register_kernels() {
  c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
  auto& aten = *new torch::Library(torch::Library::IMPL, "aten", kDispatchKey, __FILE__, __LINE__);
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    const auto op = dispatcher.findSchema(name);
    if (!op || !needs_kernel(*op)) continue;
    aten.impl(c10::toString(name).c_str(),
              torch::CppFunction::makeFromBoxedFunctor(std::make_unique<DeviceKernel>(*op)));
  }
  auto& all = *new torch::Library(torch::Library::IMPL, "_", kDispatchKey, __FILE__, __LINE__);
  all.fallback(torch::CppFunction::makeFromBoxedFunction<&run_unlisted>());
  // Attention makes the CPU's choice, which looks only at sizes and types.
  at::native::_fused_sdp_choice_stub.set_privateuse1_dispatch_ptr(&at::cpu::_fused_sdp_choice);
}

}  // namespace ebbtide::sim
