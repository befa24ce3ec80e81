#include "replay/repeatable.h"

#include <algorithm>

namespace ebbtide {
namespace {

// Each name stands for all its overloads and its in-place form, but not for those with `out`.
// Scatters that may write one element from two threads, such as index_put, are left out.
constexpr std::string_view kProducts =
    "mm addmm bmm baddbmm mv addmv _grouped_mm convolution "
    "_scaled_dot_product_flash_attention_for_cpu";
constexpr std::string_view kNormalisations =
    "native_batch_norm native_layer_norm native_group_norm _softmax _safe_softmax _log_softmax "
    "_weight_norm_interface";
constexpr std::string_view kReductions =
    "sum mean var std var_mean amax amin max min argmax argmin any all cumsum logsumexp "
    "linalg_vector_norm topk sort";
constexpr std::string_view kWindows =
    "max_pool2d_with_indices max_pool3d_with_indices avg_pool2d avg_pool3d _adaptive_avg_pool2d "
    "adaptive_max_pool2d upsample_nearest1d upsample_nearest2d upsample_nearest3d "
    "upsample_linear1d upsample_bilinear2d upsample_bicubic2d im2col";
constexpr std::string_view kCopies =
    "_to_copy clone cat stack repeat roll flip tril triu constant_pad_nd reflection_pad1d "
    "reflection_pad2d replication_pad2d pixel_shuffle pixel_unshuffle embedding gather index "
    "index_select index_add scatter scatter_add masked_fill where";
// Those that lack the tag `pointwise` on some torch.
constexpr std::string_view kPointwise =
    "gelu silu mish elu leaky_relu hardtanh hardswish hardsigmoid softplus glu threshold "
    "_prelu_kernel rsub complex polar celu hardshrink softshrink log_sigmoid_forward";
constexpr std::string_view kFills =
    "copy fill zero zeros ones full arange eye zeros_like ones_like full_like new_zeros new_ones "
    "new_full";
constexpr std::string_view kDraws =
    "bernoulli uniform normal exponential random rand randn randint rand_like randn_like "
    "cauchy geometric log_normal poisson";
constexpr std::string_view kEmpties = "empty empty_like empty_strided new_empty new_empty_strided";
// An accelerator's kernels for these add or pick in whatever order their threads finish.
constexpr std::string_view kOnlyOnCpu = "cumsum topk index_add scatter scatter_add _grouped_mm";
constexpr std::string_view kOnlyOnDevice =
    "native_dropout _scaled_dot_product_flash_attention _scaled_dot_product_efficient_attention "
    "_scaled_dot_product_cudnn_attention cudnn_batch_norm miopen_batch_norm _fused_rms_norm";

constexpr std::string_view kOfLibraries =
    "bitsandbytes::gemm_4bit bitsandbytes::dequantize_4bit bitsandbytes::dequantize_blockwise";
// Inductor calls these with `out`.
constexpr std::string_view kProductsWithOut = "aten::mm aten::addmm aten::bmm aten::baddbmm";

std::optional<c10::OperatorHandle> find(std::string_view name, const std::string& overload) {
  return c10::Dispatcher::singleton().findSchema({"aten::" + std::string(name), overload});
}

int generator_of(const c10::OperatorHandle& op) {
  return op.schema().argumentIndexWithName("generator").value_or(-1);
}

bool add_generator(Repeatable& repeatable, std::string_view name) {
  const c10::FunctionSchema& called = repeatable.op.schema();
  if (generator_of(repeatable.op) < 0) {
    const std::string& overload = called.overload_name();
    const auto sibling = find(name, overload.empty() ? "generator" : overload + "_generator");
    if (!sibling || sibling->schema().arguments().size() != called.arguments().size() + 1) {
      return false;
    }
    repeatable.op = *sibling;
    repeatable.inserts_generator = true;
  }
  repeatable.generator = generator_of(repeatable.op);
  return repeatable.generator >= 0;
}

}  // namespace

c10::Stack Repeatable::unreturned_results(const c10::Stack& arguments) const {
  c10::Stack tensors;
  if (output_argument < 0 || !in_place) return tensors;
  for (const int argument : {output_argument, changed_argument}) {
    const c10::ArrayRef<c10::IValue> list = arguments[argument].toListRef();
    tensors.insert(tensors.end(), list.begin(), list.end());
  }
  return tensors;
}

bool among(std::string_view list, std::string_view name) {
  const auto padded = [](std::string_view words) {
    return std::string(1, ' ').append(words) += ' ';
  };
  return padded(list).find(padded(name)) != std::string::npos;
}

bool is_tagged_pointwise(const c10::OperatorHandle& op, std::string_view name) {
  const c10::OperatorHandle functional = find(name, op.schema().overload_name()).value_or(op);
  return (op.hasTag(at::Tag::pointwise) || functional.hasTag(at::Tag::pointwise)) &&
         !op.hasTag(at::Tag::nondeterministic_seeded);
}

std::optional<Repeatable> as_repeatable(const c10::OperatorHandle& op) {
  const c10::FunctionSchema& schema = op.schema();
  std::string_view name = schema.name();
  const auto index_of = [&](const char* argument) {
    return schema.argumentIndexWithName(argument).value_or(-1);
  };
  if (name == "ebbtide::compiled_kernel") {
    return Repeatable{.op = op,
                      .in_place = true,
                      .changed_argument = index_of("changed"),
                      .output_argument = index_of("filled"),
                      .on_cpu = false};
  }
  if (among(kProductsWithOut, name) && schema.overload_name() == "out") {
    return Repeatable{
        .op = op, .output_argument = index_of("out"), .obeys_autocast = true, .on_cpu = false};
  }
  if (among(kOfLibraries, name) && schema.overload_name().empty()) {
    return Repeatable{.op = op, .obeys_autocast = true, .on_cpu = false};
  }
  if (!name.starts_with("aten::")) return std::nullopt;
  name.remove_prefix(name.find("::") + 2);
  const std::vector<c10::Argument>& arguments = schema.arguments();
  const auto aliased = std::ranges::count_if(
      arguments, [](const c10::Argument& argument) { return argument.alias_info() != nullptr; });
  Repeatable repeatable{.op = op, .in_place = name.ends_with('_') && !name.ends_with("__")};
  if (name == "rrelu_with_noise" && aliased == 1 && schema.overload_name().empty()) {
    repeatable.fills_noise = true;
    repeatable.on_device = false;
    return add_generator(repeatable, name) ? std::optional(repeatable) : std::nullopt;
  }
  if (aliased != (repeatable.in_place ? 1 : 0)) return std::nullopt;
  if (repeatable.in_place) name.remove_suffix(1);

  repeatable.on_device = !among(kOnlyOnCpu, name);
  repeatable.convolves = name == "convolution";
  if (among(kOnlyOnDevice, name)) {
    repeatable.on_cpu = false;
    repeatable.uses_default_rng = op.hasTag(at::Tag::nondeterministic_seeded);
    return repeatable;
  }
  if (among(kDraws, name)) {
    return add_generator(repeatable, name) ? std::optional(repeatable) : std::nullopt;
  }
  if (among(kFills, name)) return repeatable;
  if (repeatable.in_place) repeatable.defines = Recording::Defines::kWhatWasDefined;
  if (among(kEmpties, name)) repeatable.defines = Recording::Defines::kNothing;
  // The attention kernel has the tag for random operators, but on the CPU it refuses dropout.
  repeatable.obeys_autocast = among(kProducts, name);
  repeatable.grouped = name == "_grouped_mm";
  for (const std::string_view list :
       {kProducts, kNormalisations, kReductions, kWindows, kCopies, kPointwise, kEmpties}) {
    if (among(list, name)) return repeatable;
  }
  return is_tagged_pointwise(op, name) ? std::optional(repeatable) : std::nullopt;
}

}  // namespace ebbtide
