#include "rows/row_traits.h"

#include "replay/repeatable.h"

namespace ebbtide {
namespace {

using RowKind = RowTraits::Kind;

// Each name stands for its overloads and its in-place form, but not for those with `out`.
constexpr std::string_view kUntaggedPointwise =
    "_to_copy clone where masked_fill gelu silu mish elu leaky_relu hardtanh hardswish hardsigmoid "
    "softplus threshold rsub gelu_backward silu_backward mish_backward elu_backward "
    "leaky_relu_backward hardtanh_backward hardswish_backward hardsigmoid_backward "
    "softplus_backward threshold_backward tanh_backward sigmoid_backward";
constexpr std::string_view kRoundingOnce =
    "_to_copy clone where masked_fill add sub mul div neg abs eq ne lt le gt ge logical_and "
    "logical_or logical_not bitwise_and bitwise_or bitwise_not threshold_backward";
constexpr std::array<std::pair<RowKind, std::string_view>, 8> kNamesOfKinds{{
    {RowKind::kSoftmax,
     "_softmax _safe_softmax _log_softmax _softmax_backward_data _log_softmax_backward_data"},
    {RowKind::kReduction,
     "sum mean var std amax amin max min argmax argmin any all logsumexp linalg_vector_norm"},
    {RowKind::kIndexed, "gather scatter scatter_add"},
    {RowKind::kLoss, "nll_loss_forward"},
    {RowKind::kLossBackward, "nll_loss_backward"},
    {RowKind::kJoin, "cat stack"},
    {RowKind::kPad, "slice_backward select_backward"},
    {RowKind::kZeros, "zeros new_zeros zeros_like"},
}};

std::optional<RowKind> kind_of(const c10::OperatorHandle& op, std::string_view name) {
  const c10::FunctionSchema& schema = op.schema();
  if (schema.argumentIndexWithName("names")) return std::nullopt;
  for (const auto& [kind, names] : kNamesOfKinds) {
    if (!among(names, name)) continue;
    const bool needs_dim = kind == RowKind::kReduction || kind == RowKind::kIndexed;
    if (!needs_dim || schema.argumentIndexWithName("dim")) return kind;
  }
  const bool pointwise = among(kUntaggedPointwise, name) || is_tagged_pointwise(op, name);
  return pointwise && schema.returns().size() == 1 ? std::optional(RowKind::kPointwise)
                                                   : std::nullopt;
}

}  // namespace

std::optional<RowTraits> as_row_wise(const c10::OperatorHandle& op, const OperatorInfo& whole) {
  const c10::FunctionSchema& schema = op.schema();
  std::string_view name = schema.name();
  if (!name.starts_with("aten::")) return std::nullopt;
  name.remove_prefix(name.find("::") + 2);
  const bool in_place = name.ends_with('_') && !name.ends_with("__");
  if (in_place) name.remove_suffix(1);
  const auto aliased = std::ranges::count_if(
      schema.arguments(), [](const c10::Argument& each) { return each.alias_info() != nullptr; });
  const auto is_tensor = [](const c10::Argument& result) {
    return result.type()->kind() == c10::TypeKind::TensorType;
  };
  const std::optional<RowKind> kind = kind_of(op, name);
  if (!kind || aliased != (in_place ? 1 : 0) || !std::ranges::all_of(schema.returns(), is_tensor)) {
    return std::nullopt;
  }
  const OperatorInfo info{
      .name = whole.name, .kind = mix(whole.kind, 1) | 1U, .allocates = true, .in_blocks = true};
  return RowTraits{
      .op = op,
      .info = info,
      .whole_kind = whole.kind,
      .kind = *kind,
      .in_place = in_place,
      .copies = name == "_to_copy" || name == "clone",
      .rounds_once = among(kRoundingOnce, name) && !schema.argumentIndexWithName("rounding_mode"),
      .adds_dimension = name == "stack" || name == "select_backward"};
}

}  // namespace ebbtide
