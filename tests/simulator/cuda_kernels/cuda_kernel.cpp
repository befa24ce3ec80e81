#include "simulator/cuda_kernels/cuda_kernel.h"

#include <ATen/Context.h>
#include <c10/cuda/CUDAStream.h>

#include "simulator/cuda/context.h"
#include "simulator/cuda/operator_scope.h"
#include "simulator/cuda_kernels/operator_time.h"
#include "simulator/cuda_kernels/tagging.h"
#include "simulator/cuda_kernels/values.h"
#include "simulator/kernels/host_kernels.h"

namespace ebbtide::sim {
namespace {

// Excluded on a thread while torch's code for an operator runs, so that the operators that it calls
// count as its parts. ebbtide may move or recompute tensors in the middle of that code. It resets
// the thread's keys first, and so its operators count as their own. Any unused key below Python
// would do: a Python mode excludes all those above.
constexpr c10::DispatchKey kInsideOperator = c10::DispatchKey::Vulkan;

c10::Device device_among(Values arguments) {
  std::optional<c10::Device> found;
  for (const c10::IValue& argument : arguments) {
    each_tensor(argument, [&](const at::Tensor& tensor) {
      if (!found && tensor.is_cuda()) found = tensor.device();
    });
    if (!found && argument.isDevice() && argument.toDevice().has_index()) {
      found = argument.toDevice();
    }
  }
  return found.value_or(c10::Device(c10::kCUDA, c10::cuda::current_device()));
}

StreamId current_stream_of(c10::Device device) {
  cudaStream_t stream = c10::cuda::getCurrentCUDAStream(device.index()).stream();
  return stream == nullptr ? static_cast<StreamId>(device.index()) : id_of(stream);
}

// torch's code then changes real bytes, so the work must not be done a second time.
bool writes_to_host(const Signature& signature, Values arguments) {
  bool found = false;
  for (size_t index = 0; index < arguments.size(); ++index) {
    if (signature.uses[index] == Use::kRead) continue;
    each_tensor(arguments[index], [&](const at::Tensor& tensor) { found |= tensor.is_cpu(); });
  }
  return found;
}

// torch then calls an operator for each index of the lists, on that index's device.
bool has_lists_across_devices(const Signature& signature, Values arguments) {
  if (!signature.listwise) return false;
  const c10::Device first = device_among(arguments);
  bool found = false;
  for (const c10::IValue& argument : arguments) {
    each_tensor(argument, [&](const at::Tensor& tensor) {
      found |= tensor.is_cuda() && tensor.device() != first;
    });
  }
  return found;
}

std::optional<at::Generator> generator_of(const Call& call) {
  if (!call.signature.random) return std::nullopt;
  const auto given = Arguments(call.signature, call.arguments)["generator"];
  if (given.isGenerator() && given.toGenerator().defined()) {
    // torch's code refuses another device's.
    return given.toGenerator().device().is_cuda() ? given.toGenerator()
                                                  : std::optional<at::Generator>();
  }
  return at::globalContext().defaultGenerator(call.device);
}

bool shows_quirk(const Call& call) {
  using When = Machine::Quirk::When;
  const auto locked = machine().lock();
  Machine::Quirk& quirk = locked->quirk;
  if (quirk.name != call.signature.schema.name()) return false;
  if (quirk.when == When::kEveryOtherCall) return ++quirk.calls % 2 == 0;
  const Span first = span_of(call.arguments.front().toTensor());
  if (quirk.when == When::kLargerThan) return first.size > quirk.bytes;
  return (first.begin() - locked->checker().block_at(first.data).begin()) % quirk.bytes != 0;
}

}  // namespace

CudaKernel::CudaKernel(const c10::OperatorHandle& op)
    : signature_(op),
      original_(op.getComputedKernelForDispatchKey(c10::DispatchKey::CUDA)),
      stand_in_(find_stand_in(signature_)) {}

void CudaKernel::operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                            c10::Stack* stack) const {
  const size_t count = signature_.uses.size();
  const bool nested = c10::impl::tls_is_dispatch_key_excluded(kInsideOperator);
  // An operator that indexes by a mask asks `nonzero` for the shape of its result.
  if (nested && stand_in_ == nullptr && signature_.name != "nonzero") {
    return original_.callBoxed(op, keys, stack);
  }
  if (const Values arguments = torch::jit::last(*stack, count);
      writes_to_host(signature_, arguments) || has_lists_across_devices(signature_, arguments)) {
    const OperatorScope in_parts(false);
    return original_.callBoxed(op, keys, stack);
  }

  std::optional<SharedMachine::OwnWork> own(std::in_place, machine());
  Call call{op, signature_, torch::jit::last(*stack, count).vec()};
  call.device = device_among(call.arguments);
  call.stream = current_stream_of(call.device);
  const bool strays = !nested && report_strays(signature_, call.arguments, call.stream);
  const std::optional<at::Generator> generator = generator_of(call);
  const uint64_t seed = generator ? seed_at(*generator) : 0;
  own.reset();

  // A copy is mostly calls of the runtime, which work as they are.
  const bool whole = signature_.name != "copy_";
  std::optional<OperatorScope> scope(std::in_place, whole);
  try {
    const c10::impl::ExcludeDispatchKeyGuard inside(whole ? c10::DispatchKeySet(kInsideOperator)
                                                          : c10::DispatchKeySet());
    if (stand_in_ != nullptr) {
      torch::jit::drop(*stack, count);
      for (c10::IValue& result : stand_in_(call)) stack->push_back(std::move(result));
      ++scope->launches;
    } else {
      original_.callBoxed(op, keys, stack);
    }
  } catch (const c10::OutOfMemoryError&) {
    if (scope->launches > 0 && !strays && !nested) spoil_updated_arguments(call);
    throw;
  }
  const int launches = scope->launches;
  scope.reset();
  if (nested) OperatorScope::innermost()->launches += launches;
  if ((nested && stand_in_ != nullptr) || strays || launches == 0) return;

  own.emplace(machine());
  if (generator && seed_at(*generator) != seed) call.seed = seed;
  const size_t result_count = signature_.schema.returns().size();
  const std::span results(stack->end() - static_cast<ptrdiff_t>(result_count), result_count);
  const Config config = machine()->config();
  call.corrupted |= machine()->corrupts(signature_.schema.name());
  call.corrupted |= shows_quirk(call);
  config.hollow ? tag_results(call, results) : compute_results(call, results);

  Footprint footprint(signature_, call.arguments, Values(results.data(), results.size()));
  footprint.kernel.seconds = operator_seconds(config.card, call, results, footprint, launches);
  const auto locked = machine().lock();
  locked->timeline().advance((launches - 1) * config.speeds.launch_cost);
  locked->launch(call.stream, std::move(footprint.kernel));
}

}  // namespace ebbtide::sim
