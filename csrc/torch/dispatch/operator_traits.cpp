#include "dispatch/operator_traits.h"

#include <algorithm>
#include <array>

#include "cpu/row_picks.h"

namespace ebbtide {
namespace {

constexpr std::string_view kTritonKernel = "ebbtide::triton_kernel";

bool holds_tensors(const c10::Type& type) {
  return type.kind() == c10::TypeKind::TensorType ||
         std::ranges::any_of(type.containedTypes(),
                             [](const c10::TypePtr& inner) { return holds_tensors(*inner); });
}

bool any_tensor(const std::vector<c10::Argument>& values) {
  return std::ranges::any_of(
      values, [](const c10::Argument& value) { return holds_tensors(*value.type()); });
}

bool is_written(const c10::AliasInfo* alias) {
  return alias != nullptr &&
         (alias->isWrite() || std::ranges::any_of(alias->containedTypes(), [](const auto& inner) {
            return is_written(&inner);
          }));
}

// Our own operators stand for kernels. Inductor's are torch's own, and a Triton kernel is anyone's.
bool is_builtin(std::string_view name) {
  return name.starts_with("aten::") || (name.starts_with("ebbtide::") && name != kTritonKernel);
}

// Any other library's operator may keep an address for later.
bool is_self_contained(std::string_view name) {
  return name == kTritonKernel || name.starts_with("bitsandbytes::") ||
         name.starts_with("flash_attn");
}

// A schema that was inferred from a C++ signature numbers its arguments, and declares nothing. An
// operator with no result must be there for some effect.
bool may_declare_writes(const c10::FunctionSchema& schema) {
  return !schema.arguments().empty() && schema.arguments().front().name() != "_0" &&
         (schema.is_mutable() || !schema.returns().empty());
}

// The batch-norm family updates its statistics without saying so, and the RNN kernels their
// buffers. A lazy clone's bytes can be written from then on with no warning.
bool is_written_secretly(std::string_view name, std::string_view argument) {
  return (argument.starts_with("running_") && !name.ends_with("_backward")) ||
         argument.starts_with("reserve") || argument == "dropout_state" ||
         argument == "workspace" || name == "aten::_lazy_clone";
}

bool picks_elements(std::string_view name) {
  constexpr std::array kWords = {"index", "embedding", "gather",      "scatter",
                                 "take",  "put",       "searchsorted"};
  return std::ranges::any_of(
      kWords, [&](const char* word) { return name.find(word) != std::string_view::npos; });
}

bool rereads_memory(std::string_view name) {
  constexpr std::array kWords = {"mm", "attention", "rnn", "linalg", "sort", "fft", "dist"};
  return picks_elements(name) || std::ranges::any_of(kWords, [&](const char* word) {
           return name.find(word) != std::string_view::npos;
         });
}

bool uses_only_shapes(std::string_view name) {
  return is_builtin(name) &&
         (name.ends_with("_like") || name.starts_with("aten::new_") || name == "aten::set_");
}

const char* why_disowned(std::string_view name, bool collective) {
  if (collective) return "collective";
  if (name == "aten::record_stream") return "used on several streams";
  return name == "aten::_lazy_clone" ? "copy-on-write" : nullptr;
}

bool is_fused_optimizer(const c10::FunctionSchema& schema) {
  return schema.name().starts_with("aten::_fused_") && schema.argumentIndexWithName("lr");
}

// _foreach_max pads with zeros on some torch, so its result depends on the rest of its list, and
// _foreach_mm may pick its kernel by the list.
bool can_split(const c10::FunctionSchema& schema) {
  const std::string& name = schema.name();
  const bool by_index = (name.starts_with("aten::_foreach_") && name != "aten::_foreach_max" &&
                         name != "aten::_foreach_mm") ||
                        name.starts_with("aten::_amp_foreach_") || is_fused_optimizer(schema);
  return by_index && std::ranges::all_of(schema.returns(), [](const c10::Argument& result) {
           return result.type()->kind() == c10::TypeKind::ListType;
         });
}

bool is_view(const c10::OperatorHandle& op) {
  // Views that their schemas do not declare, and questions about metadata.
  constexpr std::array kUndeclared = {
      "aten::_unsafe_view", "aten::unsafe_split", "aten::unsafe_split_with_sizes",
      "aten::is_same_size", "aten::is_set_to",    "aten::_has_same_storage_numel",
      "aten::is_pinned",    "aten::sym_size",     "aten::sym_stride",
      "aten::sym_numel"};
  const std::string& name = op.schema().name();
  if (std::ranges::find(kUndeclared, name) != kUndeclared.end()) return true;
  if (op.hasTag(at::Tag::inplace_view)) {
    return name != "aten::set_" && name.find("resize") == std::string::npos;
  }
  const std::vector<c10::Argument>& results = op.schema().returns();
  return !results.empty() && std::ranges::all_of(results, [](const c10::Argument& result) {
    return result.alias_info() != nullptr && !is_written(result.alias_info());
  });
}

}  // namespace

OperatorTraits::OperatorTraits(const c10::OperatorHandle& op)
    : argument_count(static_cast<int>(op.schema().arguments().size())),
      result_count(static_cast<int>(op.schema().returns().size())),
      attaches_storage(op.schema().name() == "aten::set_"),
      uses_rng(op.hasTag(at::Tag::nondeterministic_seeded)),
      repeatable(as_repeatable(op)) {
  const c10::FunctionSchema& schema = op.schema();
  const std::string& name = schema.name();
  // Other libraries' schemas are not trusted unchecked: none of the collectives declares its
  // writes.
  const bool trusted = is_builtin(name);
  bool writes_any = schema.is_mutable();
  for (int i = 0; i < argument_count && !uses_only_shapes(name); ++i) {
    const c10::Argument& argument = schema.arguments()[i];
    if (!holds_tensors(*argument.type())) continue;
    const bool declared =
        is_written(argument.alias_info()) || is_written_secretly(name, argument.name());
    const bool written = !trusted || declared;
    data_arguments.push_back({.index = i, .writes = written, .declared_written = declared});
    writes_any = writes_any || written;
  }
  const auto is_new = [](const c10::Argument& result) { return result.alias_info() == nullptr; };
  info = {
      .name = name,
      .kind = std::hash<c10::OperatorName>()(op.operator_name()) | 1U,
      // A call that cannot be split takes every parameter and all their state at once.
      .advice = is_fused_optimizer(schema) ? "an optimizer with fused=False" : "a smaller batch",
      .builtin = trusted,
      .self_contained = is_self_contained(name),
      .allocates = std::ranges::any_of(schema.returns(), is_new),
      .pure = trusted && !writes_any && !uses_rng,
      .collective = name.starts_with("c10d::") || name.starts_with("_c10d_functional"),
      .sparing = !trusted || picks_elements(name),
      .peeks = name == "aten::_local_scalar_dense",
      .rereads = rereads_memory(name),
      .locks_generator = uses_rng && !repeatable,
      .reorders = name.find("conv") != std::string::npos || name.find("sort") != std::string::npos,
  };
  writes = writes_any;
  declares_writes = !trusted && !info.collective && may_declare_writes(schema);
  rows = as_row_wise(op, info);
  picks_rows = ebbtide::picks_rows(schema);
  scratch = scratch_estimator(schema);
  loops = name.starts_with("aten::_foreach_");
  oom_changes_algorithm = trusted && name.find("convolution") != std::string::npos;
  multiplies = trusted && (name.ends_with("mm") || name.ends_with("mm_"));
  splits = can_split(schema);
  fused = is_fused_optimizer(schema);
  returns_a_value = name == "aten::_local_scalar_dense" || name == "aten::equal";
  if ((name == "aten::copy_" || name == "aten::_to_copy") && schema.overload_name().empty()) {
    non_blocking_argument = schema.argumentIndexWithName("non_blocking").value_or(-1);
  }
  size_argument = schema.argumentIndexWithName("size").value_or(-1);
  scalars_argument = schema.argumentIndexWithName("scalars").value_or(-1);
  in_place_elementwise =
      name.ends_with('_') && (splits || repeatable || size_argument >= 0 || attaches_storage);
  disowns = why_disowned(name, info.collective);
}

bool takes_tensors(const c10::FunctionSchema& schema) { return any_tensor(schema.arguments()); }

bool needs_hook(const c10::OperatorHandle& op) {
  const c10::FunctionSchema& schema = op.schema();
  if (!takes_tensors(schema) && !any_tensor(schema.returns())) return false;
  using Key = c10::DispatchKey;
  const bool decomposes =
      op.hasKernelForDispatchKey(Key::CompositeImplicitAutograd) &&
      std::ranges::none_of(std::array{Key::CPU, Key::CUDA, Key::XPU, Key::PrivateUse1},
                           [&](Key key) { return op.hasKernelForDispatchKey(key); });
  return !decomposes && !(is_builtin(schema.name()) && is_view(op));
}

}  // namespace ebbtide
