// Autocast with CUDA's lists of operators. Boxed, because the typed kernels take minutes to
// compile.
#include <ATen/autocast_mode.h>

#include "simulator/torch/backend.h"

namespace ebbtide::sim {
namespace {

enum class Policy { kLowerPrecision, kFloat, kFloatResult, kWidest };

bool is_float(const c10::IValue& value) {
  return value.isTensor() && value.toTensor().defined() &&
         value.toTensor().scalar_type() == at::kFloat;
}

template <Policy kPolicy>
void cast_and_call(const c10::OperatorHandle& op, c10::Stack* stack) {
  const c10::impl::ExcludeDispatchKeyGuard below(c10::DispatchKey::AutocastPrivateUse1);
  const auto first = stack->end() - static_cast<ptrdiff_t>(op.schema().arguments().size());
  if (kPolicy == Policy::kFloatResult) {
    c10::IValue& type = first[op.schema().argumentIndexWithName("dtype").value()];
    if (type.isNone() && at::autocast::is_eligible(first->toTensor(), kDeviceType))
      type = at::kFloat;
    return op.callBoxed(stack);
  }
  const bool widens = kPolicy == Policy::kFloat ||
                      (kPolicy == Policy::kWidest && std::any_of(first, stack->end(), is_float));
  const at::ScalarType type = widens ? at::kFloat : at::autocast::get_autocast_dtype(kDeviceType);
  for (auto value = first; value != stack->end(); ++value) {
    if (value->isTensor()) {
      *value = at::autocast::cached_cast(type, value->toTensor(), kDeviceType);
    } else if (value->isTensorList()) {
      const std::vector<at::Tensor> tensors = value->toTensorVector();
      *value = at::autocast::cached_cast(type, at::TensorList(tensors), kDeviceType);
    }
  }
  op.callBoxed(stack);
}

// A name is "operator" or "operator, overload".
template <Policy kPolicy>
void cast_for(torch::Library& library, std::initializer_list<const char*> names) {
  for (std::string name : names) {
    if (const size_t comma = name.find(", "); comma != std::string::npos)
      name.replace(comma, 2, ".");
    library.impl(name.c_str(),
                 torch::CppFunction::makeFromBoxedFunction<&cast_and_call<kPolicy>>());
  }
}

}  // namespace

void register_autocast() {
  constexpr auto kKey = c10::DispatchKey::AutocastPrivateUse1;
  auto& all = *new torch::Library(torch::Library::IMPL, "_", kKey, __FILE__, __LINE__);
  all.fallback(torch::CppFunction::makeFallthrough());
  auto& aten = *new torch::Library(torch::Library::IMPL, "aten", kKey, __FILE__, __LINE__);
#define EBBTIDE_NAME(...) #__VA_ARGS__,
  cast_for<Policy::kLowerPrecision>(aten, {AT_FORALL_LOWER_PRECISION_FP(EBBTIDE_NAME)});
  cast_for<Policy::kFloat>(aten, {AT_FORALL_FP32(EBBTIDE_NAME)});
  cast_for<Policy::kFloatResult>(aten, {AT_FORALL_FP32_SET_OPT_DTYPE(EBBTIDE_NAME)});
  cast_for<Policy::kWidest>(aten, {AT_FORALL_PROMOTE(EBBTIDE_NAME)});
#undef EBBTIDE_NAME
}

}  // namespace ebbtide::sim
