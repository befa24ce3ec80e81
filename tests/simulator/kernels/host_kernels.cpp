#include "simulator/kernels/host_kernels.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/ops/addmm.h>
#include <ATen/ops/convolution.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/log_sigmoid_forward.h>
#include <ATen/ops/matmul.h>
#include <ATen/ops/native_batch_norm_backward.h>

#include "simulator/kernels/attention.h"
#include "simulator/kernels/rms_norm.h"

namespace ebbtide::sim {
namespace {

// The CPU's kernel takes no generator, and would draw from the CPU's.
c10::Stack drop_out(const Arguments& arguments, const at::Generator& generator) {
  const at::Tensor input = arguments.tensor("input");
  const bool training = arguments["train"].toOptional<bool>().value_or(true);
  const double keep = training ? 1 - arguments["p"].toDouble() : 1;
  const at::Tensor mask = at::empty_like(input, at::kBool).bernoulli_(keep, generator);
  return {input.mul(mask).mul_(keep == 0 ? 0 : 1 / keep), mask};
}

// cuDNN's, its transposed one, and CUDA's depthwise one.
c10::Stack convolve(const Arguments& arguments) {
  const at::Tensor input = arguments.tensor("self");
  const std::vector<int64_t> stride = arguments["stride"].toIntVector();
  const bool transposed = !arguments["output_padding"].isNone();
  return {at::convolution(
      input, arguments.tensor("weight"), arguments.tensor("bias"), stride,
      arguments["padding"].toIntVector(), arguments["dilation"].toIntVector(), transposed,
      transposed ? arguments["output_padding"].toIntVector() : std::vector<int64_t>(stride.size()),
      arguments["groups"].toOptional<int64_t>().value_or(input.size(1)))};
}

// cuDNN's has the arguments of torch's own, and one more result.
void normalize_batch(c10::Stack& stack) {
  c10::Dispatcher::singleton().findSchemaOrThrow("aten::native_batch_norm", "").callBoxed(stack);
  stack.emplace_back();
}

c10::Stack normalize_batch_backward(const Arguments& arguments) {
  const auto [input, weight, bias] = at::native_batch_norm_backward(
      arguments.tensor("grad_output"), arguments.tensor("input"), arguments.tensor("weight"), {},
      {}, arguments.tensor("save_mean"), arguments.tensor("save_var"), /*train=*/true,
      arguments["epsilon"].toDouble(), {true, true, true});
  return {input, weight, bias};
}

// The CPU has no product with `out_dtype`. Its arguments have been widened already.
c10::Stack multiply_into_float(const Arguments& arguments) {
  const bool adds = arguments.tensor("mat1").defined();
  at::Tensor result =
      adds ? at::addmm(arguments.tensor("self"), arguments.tensor("mat1"), arguments.tensor("mat2"),
                       arguments["beta"].toScalar(), arguments["alpha"].toScalar())
           : at::matmul(arguments.tensor("self"), arguments.tensor("mat2"));
  const at::Tensor out = arguments.tensor("out");
  return {out.defined() ? out.copy_(result) : result};
}

void run_kernel(const c10::OperatorHandle& op, const Signature& signature, c10::Stack& stack,
                uint64_t seed) {
  const Arguments arguments(signature, stack);
  if (is_fused_attention(signature)) {
    stack = attend(signature, arguments, seed);
  } else if (signature.name == "native_dropout") {
    stack = drop_out(arguments, at::detail::createCPUGenerator(seed));
  } else if (signature.is({"mm", "addmm", "bmm"}) && !arguments["out_dtype"].isNone()) {
    stack = multiply_into_float(arguments);
  } else if (signature.name == "log_sigmoid_backward") {
    // CUDA's forward kernel leaves the buffer empty.
    stack[2] = std::get<1>(at::log_sigmoid_forward(arguments.tensor("self")));
    op.callBoxed(stack);
  } else if (signature.name == "_fused_rms_norm") {
    rms_norm(stack);
  } else if (signature.name == "_fused_rms_norm_backward") {
    rms_norm_backward(stack);
  } else if (signature.name == "cudnn_batch_norm") {
    normalize_batch(stack);
  } else if (signature.name == "cudnn_batch_norm_backward") {
    stack = normalize_batch_backward(arguments);
  } else if (signature.is(
                 {"cudnn_convolution", "cudnn_convolution_transpose", "_conv_depthwise2d"})) {
    stack = convolve(arguments);
  } else {
    op.callBoxed(stack);
  }
}

}  // namespace

void compute_on_host(const c10::OperatorHandle& op, const Signature& signature, c10::Stack& stack,
                     uint64_t seed, bool widens) {
  std::vector<std::pair<at::Tensor, at::Tensor>> narrowed;
  for (size_t index = 0; index < stack.size(); ++index) {
    const std::string& name = signature.schema.arguments()[index].name();
    if (name == "generator") stack[index] = at::detail::createCPUGenerator(seed);
    if (!widens) continue;
    if (name == "half_to_float") stack[index] = false;
    if (name == "input_dtype" && stack[0].toTensor().scalar_type() == at::kFloat) {
      stack[index] = at::kFloat;
    }
    map_tensors(stack[index], [&](const at::Tensor& tensor) {
      if (!c10::isReducedFloatingType(tensor.scalar_type())) return tensor;
      at::Tensor wide = tensor.to(at::kFloat);
      if (signature.uses[index] != Use::kRead) narrowed.emplace_back(tensor, wide);
      return wide;
    });
  }
  run_kernel(op, signature, stack, seed);
  for (const auto& [tensor, wide] : narrowed) tensor.copy_(wide);
}

// The CPU's engine keeps 32 bits of its seed.
uint64_t seed_at(const at::Generator& generator) {
  return mix(generator.current_seed(), generator.get_offset()) >> 32;
}

}  // namespace ebbtide::sim
