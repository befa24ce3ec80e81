#include "simulator/cuda_kernels/cudnn.h"

#include <ATen/Context.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like.h>

namespace ebbtide::sim {
namespace {

// Like cuDNN, a convolution with no room for its workspace says nothing, and rounds differently.
void take_workspace(Call& call, const at::Tensor& input) {
  try {
    at::empty({static_cast<int64_t>(input.nbytes())}, input.options().dtype(at::kByte));
  } catch (const c10::OutOfMemoryError&) {
    ++machine()->counters().workspace_failures;
    call.corrupted = true;
  }
}

at::MemoryFormat format_of(const at::Tensor& input, const at::Tensor& weight) {
  const at::MemoryFormat format = input.suggest_memory_format();
  return format == at::MemoryFormat::Contiguous ? weight.suggest_memory_format() : format;
}

c10::Stack convolution(Call& call) {
  const Arguments arguments = call.named();
  const at::Tensor input = arguments.tensor("self");
  const at::Tensor weight = arguments.tensor("weight");
  const bool transposed = !arguments["output_padding"].isNone();
  std::vector<int64_t> sizes{
      input.size(0), transposed ? weight.size(1) * arguments["groups"].toInt() : weight.size(0)};
  for (int64_t side = 2; side < input.dim(); ++side) {
    const auto along = [&](const char* name) { return arguments[name].toIntVector().at(side - 2); };
    const int64_t lost = along("dilation") * (weight.size(side) - 1) + 1 - 2 * along("padding");
    sizes.push_back(transposed
                        ? (input.size(side) - 1) * along("stride") + lost + along("output_padding")
                        : (input.size(side) - lost) / along("stride") + 1);
  }
  const at::Tensor output = at::empty(sizes, input.options(), format_of(input, weight));
  take_workspace(call, input);
  return {output};
}

c10::Stack convolution_backward(Call& call) {
  const Arguments arguments = call.named();
  const at::Tensor input = arguments.tensor("input");
  const at::Tensor weight = arguments.tensor("weight");
  const c10::List<bool> wanted = arguments["output_mask"].toBoolList();
  c10::Stack results(3, at::Tensor());
  if (wanted.get(0)) results[0] = at::empty_like(input, format_of(input, weight));
  if (wanted.get(1)) results[1] = at::empty_like(weight, format_of(input, weight));
  if (wanted.get(2)) results[2] = weight.new_empty({arguments.tensor("grad_output").size(1)});
  take_workspace(call, input);
  return results;
}

// The saved statistics are the mean and the inverse of the deviation, as torch's own kernel's.
c10::Stack batch_norm(Call& call) {
  const at::Tensor input = call.named().tensor("input");
  const at::Tensor weight = call.named().tensor("weight");
  const int64_t saved = call.named()["training"].toBool() ? input.size(1) : 0;
  return {at::empty_like(input, input.suggest_memory_format()), weight.new_empty({saved}),
          weight.new_empty({saved}), input.new_empty({0}, at::kByte)};
}

c10::Stack batch_norm_backward(Call& call) {
  const at::Tensor input = call.named().tensor("input");
  const at::Tensor weight = call.named().tensor("weight");
  return {at::empty_like(input, input.suggest_memory_format()), at::empty_like(weight),
          at::empty_like(weight)};
}

c10::Stack attention(Call& call) {
  const Arguments arguments = call.named();
  const at::Tensor query = arguments.tensor("query");
  std::vector<int64_t> sizes = query.sizes().vec();
  sizes[3] = arguments.tensor("value").size(3);
  const at::Tensor output = query.sizes() == sizes ? at::empty_like(query) : query.new_empty(sizes);
  sizes[3] = 1;
  const at::Tensor log_sum =
      arguments["compute_log_sumexp"].toBool() ? query.new_empty(sizes, at::kFloat) : at::Tensor();
  const at::Tensor seed = query.new_empty({}, at::kLong);
  const at::Tensor offset = query.new_empty({}, at::kLong);
  if (arguments["dropout_p"].toDouble() > 0) {
    at::Generator generator = at::globalContext().defaultGenerator(call.device);
    const std::lock_guard lock(generator.mutex());
    generator.set_offset(generator.get_offset() + 4);
  }
  const at::Tensor none;
  return {output, log_sum, none, none, sizes[2], arguments.tensor("key").size(2),
          seed,   offset,  none};
}

c10::Stack attention_backward(Call& call) {
  c10::Stack results;
  for (const char* name : {"query", "key", "value"}) {
    results.emplace_back(at::empty_like(call.named().tensor(name)));
  }
  // The query's gradient is summed in float32.
  at::empty_like(call.named().tensor("query"), at::kFloat);
  return results;
}

}  // namespace

StandIn find_stand_in(const Signature& signature) {
  if (!signature.schema.overload_name().empty()) return nullptr;
  if (signature.is({"cudnn_convolution", "cudnn_convolution_transpose"})) return &convolution;
  if (signature.name == "convolution_backward") return &convolution_backward;
  if (signature.name == "cudnn_batch_norm") return &batch_norm;
  if (signature.name == "cudnn_batch_norm_backward") return &batch_norm_backward;
  if (signature.name == "_scaled_dot_product_cudnn_attention") return &attention;
  if (signature.name == "_scaled_dot_product_cudnn_attention_backward") return &attention_backward;
  return nullptr;
}

}  // namespace ebbtide::sim
