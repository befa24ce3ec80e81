#include "simulator/cuda_kernels/row_tags.h"

#include <ATen/ops/full.h>
#include <ATen/ops/nll_loss_forward.h>

#include "simulator/kernels/aliases.h"

namespace ebbtide::sim {

bool is_row_wise(const Call& call) {
  const Signature& signature = call.signature;
  if (signature.pointwise ||
      signature.is({"_softmax", "_safe_softmax", "_log_softmax", "_softmax_backward_data",
                    "_log_softmax_backward_data", "nll_loss_forward", "nll_loss_backward", "gather",
                    "scatter", "scatter_", "scatter_add", "scatter_add_"})) {
    return true;
  }
  if (!signature.is({"sum", "mean", "var", "std", "amax", "amin", "max", "min", "argmax", "argmin",
                     "any", "all", "logsumexp", "linalg_vector_norm"})) {
    return false;
  }
  const c10::IValue& dim = call.named()["dim"];
  const bool listed = dim.isIntList() && dim.toListRef().size() == 1;
  const int64_t rank = call.arguments.front().toTensor().dim();
  return rank > 1 && (listed || dim.isInt()) &&
         ((listed ? dim.toListRef().front() : dim).toInt() + rank) % rank == rank - 1;
}

Tag hash_rows(const at::Tensor& tensor) {
  if (!tensor.defined() || tensor.layout() != at::kStrided) return 0;
  const auto locked = machine().lock();
  const Span span = span_of(tensor);
  auto all = static_cast<Tag>(tensor.scalar_type());
  if (!locked->tags().any(span)) {
    return mix(all, locked->tags().digest({tensor.storage().data(), tensor.storage().nbytes()}));
  }
  std::map<Tag, size_t> sizes;
  for (const Tags::Run& run : locked->tags().runs(span)) {
    if (run.tagged) sizes[run.tag] += run.size;
  }
  // A few rows of zeros, as in a slice's gradient, lie in some blocks and not in others.
  for (const auto& [tag, size] : sizes) {
    if (tag == kUnwritten || 16 * size >= span.size) all = mix(all, tag);
  }
  return all;
}

bool compute_loss(const Call& call, Results results, double term) {
  const at::Tensor target = call.named().tensor("target");
  if (target.dim() != 1 || machine()->tags().any(span_of(target)) ||
      results[0].toTensor().nbytes() > kLargestWithBytes) {
    return false;
  }
  Aliases aliases(call.device, call.stream);
  const at::Tensor ignored = aliases.of(target).eq(call.named()["ignore_index"].toInt());
  const at::Tensor loss = aliases.of(results[0].toTensor());
  const auto [value, count] = at::nll_loss_forward(
      at::full({target.size(0), 1}, -term, loss.options()), ignored.to(at::kLong), std::nullopt,
      call.named()["reduction"].toInt(), 1);
  loss.copy_(value);
  aliases.of(results[1].toTensor()).copy_(count);
  return true;
}

}  // namespace ebbtide::sim
