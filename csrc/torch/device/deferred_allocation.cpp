#include "device/deferred_allocation.h"

#include <ATen/Context.h>
#include <ATen/native/TensorFactories.h>

#include "device/device_call.h"
#include "device/device_storages.h"
#include "dispatch/regions.h"
#include "engine_registry.h"
#include "python/python_errors.h"

namespace ebbtide {
namespace {

// The result's layout, from the same call on the meta device. Undefined unless the result is a
// plain tensor on the accelerator.
at::Tensor predict_result(const c10::FunctionSchema& schema, c10::Stack arguments,
                          c10::function_ref<void(c10::Stack&)> run) {
  const std::optional<int> device = schema.argumentIndexWithName("device");
  const std::optional<int> pinned = schema.argumentIndexWithName("pin_memory");
  if (!device || (pinned && arguments[*pinned].isBool() && arguments[*pinned].toBool())) return {};
  arguments[*device] = c10::Device(c10::kMeta);
  try {
    const EngineWork own;
    run(arguments);
  } catch (const c10::Error&) {
    return {};  // the real call will say what is wrong
  }
  const at::Tensor& result = arguments.back().toTensor();
  const bool plain = result.is_meta() && result.layout() == c10::kStrided && !result.is_nested() &&
                     !result.is_quantized();
  return plain ? result : at::Tensor();
}

// With deterministic algorithms, torch fills what it allocates.
LazyStorages::Initializer initializer_for(const TorchDevice& device, caffe2::TypeMeta dtype,
                                          Bytes size) {
  const at::Context& context = at::globalContext();
  if (!context.deterministicAlgorithms() || !context.deterministicFillUninitializedMemory()) {
    return nullptr;
  }
  return [&device, dtype, size](std::byte* data) {
    const EngineWork own;
    const auto count = size / static_cast<Bytes>(dtype.itemsize());
    at::Tensor all = device.new_tensor(dtype).set_(device.borrow(data, size), 0, {count}, {1});
    at::native::fill_empty_deterministic_(all);
  };
}

}  // namespace

bool defer_allocation(const OperatorTraits& traits, c10::Stack& stack,
                      c10::function_ref<void(c10::Stack&)> run) try {
  if (!traits.repeatable || traits.repeatable->defines != Recording::Defines::kNothing)
    return false;
  const c10::ArrayRef<c10::IValue> arguments = torch::jit::last(stack, traits.argument_count);
  const std::optional<c10::Device> target = accelerator_of_result(arguments);
  Accelerator* const found = target ? EngineRegistry::find(*target) : nullptr;
  if (found == nullptr) return false;
  Accelerator& accelerator = *found;
  // The guess may be a few times too low, but this bound is a sixteenth of the budget at most.
  if (describe_launch(traits, arguments, /*has_result=*/true).guess <= accelerator.largest_list ||
      !accelerator.backend.takes_over() || accelerator.device.capturing()) {
    return false;
  }
  const at::Tensor layout = predict_result(traits.repeatable->op.schema(), arguments.vec(), run);
  if (!layout.defined()) return false;

  const auto size = static_cast<Bytes>(layout.storage().nbytes());
  at::Tensor result = accelerator.device.new_tensor(layout.dtype());
  DeviceBlock* block = accelerator.backend.allocate_untouched(
      size, device_context(), initializer_for(accelerator.device, layout.dtype(), size));
  if (block == nullptr) return false;
  attach(result.storage().unsafeGetStorageImpl(), *block);
  result.unsafeGetTensorImpl()->set_sizes_and_strides(layout.sizes(), layout.strides());
  torch::jit::drop(stack, traits.argument_count);
  stack.emplace_back(std::move(result));
  return true;
} catch (...) {
  rethrow_for_python();
}

}  // namespace ebbtide
