#include "simulator/cuda_kernels/operator_time.h"

#include <ATen/Context.h>

#include "simulator/kernels/attention.h"

namespace ebbtide::sim {
namespace {

double extent(const at::Tensor& tensor, int64_t dimension) {
  return static_cast<double>(tensor.size(dimension));
}

bool uses_tensor_cores(const at::Tensor& tensor, at::Float32Op op) {
  return tensor.itemsize() < 4 || at::globalContext().float32Precision(
                                      at::Float32Backend::CUDA, op) == at::Float32Precision::TF32;
}

double product_time(Card card, const at::Tensor& left, const at::Tensor& right) {
  return product_seconds(card, left.dim() == 3 ? extent(left, 0) : 1, extent(left, -2),
                         extent(right, -1), extent(left, -1), left.itemsize(),
                         uses_tensor_cores(left, at::Float32Op::MATMUL));
}

double attention_time(Card card, const Call& call) {
  const at::Tensor query = call.named().tensor("query");
  const at::Tensor key = call.named().tensor("key");
  return attention_seconds(card, {.batch = extent(query, 0),
                                  .heads = extent(query, 1),
                                  .kv_heads = extent(key, 1),
                                  .query_length = extent(query, 2),
                                  .key_length = extent(key, 2),
                                  .head_size = extent(query, 3),
                                  .item_size = query.itemsize(),
                                  .causal = call.named()["is_causal"].toBool(),
                                  .backward = call.signature.name.ends_with("_backward")});
}

// As a product: each filter is applied at each position of `applied`.
double filter_time(Card card, const at::Tensor& applied, const at::Tensor& weight) {
  const double filters = std::max(extent(weight, 0), 1.0);
  return product_seconds(card, 1, static_cast<double>(applied.numel()) / filters, filters,
                         static_cast<double>(weight.numel()) / filters, weight.itemsize(),
                         uses_tensor_cores(weight, at::Float32Op::CONV));
}

// Zero for an operator that is bound by its memory traffic.
double computing_time(Card card, const Call& call, Results results) {
  const Signature& signature = call.signature;
  const auto tensor = [&](size_t index) { return call.arguments[index].toTensor(); };
  if (signature.is({"mm", "bmm"})) return product_time(card, tensor(0), tensor(1));
  if (signature.is({"addmm", "addmm_", "_addmm_activation", "baddbmm", "baddbmm_"})) {
    return product_time(card, tensor(1), tensor(2));
  }
  if (is_fused_attention(signature)) return attention_time(card, call);
  if (signature.name == "cudnn_convolution") {
    return filter_time(card, results[0].toTensor(), tensor(1));
  }
  if (signature.name == "cudnn_convolution_transpose") {
    return filter_time(card, tensor(0), tensor(1));
  }
  if (signature.name != "convolution_backward") return 0;
  const c10::List<bool> wanted = call.named()["output_mask"].toBoolList();
  return (int{wanted.get(0)} + int{wanted.get(1)}) *
         filter_time(card, tensor(call.named()["transposed"].toBool() ? 1 : 0), tensor(2));
}

}  // namespace

double operator_seconds(Card card, const Call& call, Results results, const Footprint& footprint,
                        int launches) {
  // A gather reads about as much as it writes, however large its source.
  const bool gathers = call.signature.is({"index_select", "index", "gather", "nll_loss_forward"});
  const double read =
      gathers ? std::min(footprint.bytes_read, footprint.bytes_written) : footprint.bytes_read;
  // The loss's gradient needs only the shape of the scores.
  const double bytes =
      footprint.bytes_written + (call.signature.name == "nll_loss_backward" ? 0 : read);
  const double computing = computing_time(card, call, results);
  return (computing > 0 ? computing : memory_seconds(card, bytes)) +
         (launches - 1) * memory_seconds(card, 0);
}

}  // namespace ebbtide::sim
