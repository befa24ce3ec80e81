#include "simulator/kernels/attention.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/full.h>

namespace ebbtide::sim {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();

// Every tensor is [batch, heads, length, size].
struct Attention {
  explicit Attention(const Arguments& arguments)
      : query(arguments.tensor("query")),
        group(query.size(1) / arguments.tensor("key").size(1)),
        key(arguments.tensor("key").repeat_interleave(group, 1)),
        value(arguments.tensor("value").repeat_interleave(group, 1)),
        bias(arguments.tensor("attn_bias")),
        scale(arguments["scale"].toOptional<double>().value_or(1 / std::sqrt(query.size(3)))),
        keep(1 - arguments["dropout_p"].toDouble()),
        scores(query.matmul(key.mT()).mul_(scale)) {
    if (bias.defined()) scores.add_(bias);
    if (!arguments["is_causal"].toBool()) return;
    scores.add_(at::full({query.size(2), key.size(2)}, -kInfinity, query.options()).triu_(1));
  }

  at::Tensor weights(const at::Tensor& log_sum) const {
    return scores.sub(log_sum.unsqueeze(3)).exp_();
  }

  at::Tensor dropped(const at::Tensor& tensor, uint64_t seed) const {
    if (keep == 1) return tensor;
    const at::Generator generator = at::detail::createCPUGenerator(seed);
    return tensor.mul(at::empty_like(scores).bernoulli_(keep, generator)).div_(keep);
  }

  at::Tensor sum_groups(const at::Tensor& gradient) const {
    return gradient.unflatten(1, {-1, group}).sum(2);
  }

  at::Tensor query;
  int64_t group;  // query heads for each key head
  at::Tensor key;
  at::Tensor value;
  at::Tensor bias;
  double scale;
  double keep;
  at::Tensor scores;
};

c10::Stack attend_forward(const Signature& signature, const Attention& attention, uint64_t seed) {
  // A row that is masked throughout gives zeros.
  const at::Tensor log_sum = attention.scores.logsumexp(3).nan_to_num(NAN, kInfinity, 0);
  c10::Stack results{attention.dropped(attention.weights(log_sum), seed).matmul(attention.value),
                     log_sum};
  for (const c10::Argument& result : c10::ArrayRef(signature.schema.returns()).slice(2)) {
    results.emplace_back();
    if (result.name() != "philox_seed" && result.name() != "rng_state") continue;
    results.back() = at::full({}, static_cast<int64_t>(seed), at::kLong);
  }
  return results;
}

c10::Stack attend_backward(const Attention& attention, const Arguments& arguments,
                           const at::Tensor& outer) {
  const uint64_t seed =
      attention.keep == 1
          ? 0
          : *static_cast<const uint64_t*>(arguments.tensor("philox_seed").const_data_ptr());
  const at::Tensor log_sum =
      arguments.tensor("logsumexp").flatten(2).narrow(2, 0, attention.query.size(2));
  const at::Tensor weights = attention.weights(log_sum);
  const at::Tensor of_scores = attention.dropped(outer.matmul(attention.value.mT()), seed)
                                   .sub_(outer.mul(arguments.tensor("out")).sum(3, true))
                                   .mul_(weights);
  return {of_scores.matmul(attention.key).mul_(attention.scale),
          attention.sum_groups(of_scores.mT().matmul(attention.query).mul_(attention.scale)),
          attention.sum_groups(attention.dropped(weights, seed).mT().matmul(outer)), of_scores};
}

}  // namespace

bool is_fused_attention(const Signature& signature) {
  std::string_view name = signature.name;
  if (name.ends_with("_backward")) name.remove_suffix(std::string_view("_backward").size());
  return name.starts_with("_scaled_dot_product_") && name.ends_with("_attention");
}

c10::Stack attend(const Signature& signature, const Arguments& arguments, uint64_t seed) {
  const Attention attention(arguments);
  if (!signature.name.ends_with("_backward")) return attend_forward(signature, attention, seed);
  const char* outer = signature.schema.arguments().front().name().c_str();
  c10::Stack results = attend_backward(attention, arguments, arguments.tensor(outer));
  results.resize(signature.schema.returns().size());
  return results;
}

}  // namespace ebbtide::sim
