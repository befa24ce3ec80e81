// Every operator that computes is one kernel of the device, whose work the CPU's kernel does.
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/native/transformers/attention.h>
#include <ATen/ops/_fused_sdp_choice_cpu_dispatch.h>
#include <torch/library.h>

#include "simulator/kernels/aliases.h"
#include "simulator/kernels/footprint.h"
#include "simulator/kernels/host_kernels.h"
#include "simulator/private_use/backend.h"
#include "simulator/private_use/generator.h"

namespace ebbtide::sim {
namespace {

bool lists_host_tensors(Values arguments) {
  bool found = false;
  for (const c10::IValue& argument : arguments) {
    if (!argument.isTensorList()) continue;
    each_tensor(argument, [&](const at::Tensor& tensor) { found |= tensor.is_cpu(); });
  }
  return found;
}

// Computes first and allocates the results afterwards, so it may run out of memory with its
// arguments already changed.
void run_on_device(const c10::OperatorHandle& op, c10::Stack* stack) {
  const Signature signature(op);
  const Values arguments = torch::jit::last(*stack, signature.uses.size());
  if (signature.name.starts_with("_foreach_") && lists_host_tensors(arguments)) {
    // As on CUDA: the loop of single operators.
    return op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), stack);
  }
  const StreamId stream = current_stream();
  TORCH_CHECK(!report_strays(signature, arguments, stream), signature.name,
              " got memory that is not allocated");
  const c10::IValue& generator = Arguments(signature, arguments)["generator"];
  const uint64_t seed = signature.random ? draw_from(generator.toOptional<at::Generator>()) : 0;

  Aliases aliases(torch_device(), stream);
  c10::Stack results = aliases.of(arguments);
  {
    const OnHost host(stream);
    compute_on_host(op, signature, results, seed, /*widens=*/false);
  }
  aliases.apply_resizes();
  for (c10::IValue& result : results) {
    map_tensors(result, [&](const at::Tensor& tensor) { return aliases.adopt(tensor); });
  }
  Footprint footprint(signature, arguments, results);
  footprint.kernel.seconds =
      memory_seconds(Card::kH100, footprint.bytes_read + footprint.bytes_written);
  machine()->launch(stream, std::move(footprint.kernel));
  torch::jit::drop(*stack, arguments.size());
  std::move(results.begin(), results.end(), std::back_inserter(*stack));
}

// Without a kernel of its own, an operator with a composite one would be split into several.
bool needs_kernel(const c10::OperatorHandle& op) {
  const c10::OperatorName& name = op.operator_name();
  if (!name.name.starts_with("aten::") || op.hasKernelForDispatchKey(kDispatchKey)) return false;
  if (name.name.starts_with("aten::_foreach_")) return !name.overload_name.ends_with("out");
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
              torch::CppFunction::makeFromBoxedFunction<&run_on_device>());
  }
  auto& all = *new torch::Library(torch::Library::IMPL, "_", kDispatchKey, __FILE__, __LINE__);
  all.fallback(torch::CppFunction::makeFromBoxedFunction<&run_on_device>());
  // Attention makes the CPU's choice, which looks only at sizes and types.
  at::native::_fused_sdp_choice_stub.set_privateuse1_dispatch_ptr(&at::cpu::_fused_sdp_choice);
}

}  // namespace ebbtide::sim
