#include "simulator/kernels/signature.h"

namespace ebbtide::sim {

Signature::Signature(const c10::OperatorHandle& op)
    : name(op.operator_name().name),
      schema(op.schema()),
      random(op.hasTag(at::Tag::nondeterministic_seeded)),
      data_dependent(op.hasTag(at::Tag::data_dependent_output) ||
                     op.hasTag(at::Tag::dynamic_output_shape)) {
  name.remove_prefix(name.rfind(':') + 1);
  const std::string_view functional = name.substr(0, name.size() - (name.ends_with('_') ? 1 : 0));
  constexpr std::array kUntagged = {"_to_copy", "copy", "where",         "masked_fill",
                                    "gelu",     "silu", "gelu_backward", "silu_backward",
                                    "softplus", "rsub"};
  pointwise =
      !random && (op.hasTag(at::Tag::pointwise) || std::ranges::count(kUntagged, functional) > 0);
  listwise = name.starts_with("_foreach_") || name.starts_with("_amp_foreach_") ||
             is({"_fused_adam_", "_fused_adamw_", "_fused_sgd_", "_fused_adagrad_"});
  const bool fills = is({"copy_", "fill_", "zero_", "_foreach_zero_", "_foreach_copy_", "normal_",
                         "uniform_", "bernoulli_", "random_"});
  for (const c10::Argument& argument : schema.arguments()) {
    // Batch norm's schema does not say that it updates the running statistics.
    const bool written =
        (argument.alias_info() != nullptr && argument.alias_info()->isWrite()) ||
        (is({"native_batch_norm", "cudnn_batch_norm"}) && argument.name().starts_with("running_"));
    const Use write = fills || argument.is_out() ? Use::kOverwrite : Use::kUpdate;
    uses.push_back(written ? write : Use::kRead);
  }
}

bool Signature::is(std::initializer_list<std::string_view> names) const {
  return std::find(names.begin(), names.end(), name) != names.end();
}

const c10::IValue& Arguments::operator[](const char* name) const {
  static const c10::IValue kNone;
  const std::optional<int> index = signature_.schema.argumentIndexWithName(name);
  return index ? values_[*index] : kNone;
}

at::Tensor Arguments::tensor(const char* name) const {
  const c10::IValue& value = (*this)[name];
  return value.isTensor() ? value.toTensor() : at::Tensor();
}

void each_tensor(const c10::IValue& value, c10::function_ref<void(const at::Tensor&)> visit) {
  if (value.isTensor()) {
    if (value.toTensor().defined()) visit(value.toTensor());
  } else if (value.isTensorList() || value.isOptionalTensorList()) {
    for (const c10::IValue& item : value.toListRef()) each_tensor(item, visit);
  }
}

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

}  // namespace ebbtide::sim
