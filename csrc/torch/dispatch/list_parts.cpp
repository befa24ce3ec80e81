#include "dispatch/list_parts.h"

#include <ATen/core/Tensor.h>

#include <algorithm>

namespace ebbtide {
namespace {

bool same_layout(const at::Tensor& one, const at::Tensor& other) {
  if (one.sizes() != other.sizes()) return false;
  for (std::int64_t i = 0; i < one.dim(); ++i) {
    if (one.size(i) != 1 && one.stride(i) != other.stride(i)) return false;
  }
  return true;
}

// torch picks one of two routes for a whole call, and they round differently. So a call is split
// only if it is so uniform that each part takes the route of the whole. Returns each index's bytes.
std::vector<Bytes> sizes_if_uniform(c10::ArrayRef<c10::IValue> arguments, bool one_route) {
  const c10::ArrayRef<c10::IValue> first = arguments.front().toListRef();
  std::vector<Bytes> sizes(first.size());
  for (const c10::IValue& argument : arguments) {
    if (!argument.isList() || argument.toListRef().empty()) continue;
    const c10::ArrayRef<c10::IValue> list = argument.toListRef();
    if (list.size() != first.size()) return {};
    for (std::size_t i = 0; i < list.size(); ++i) {
      if (list[i].isComplexDouble()) return {};
      if (!list[i].isTensor()) continue;
      const at::Tensor& tensor = list[i].toTensor();
      const at::Tensor& head = list.front().toTensor();
      const bool plain = tensor.defined() && !tensor.is_nested() &&
                         tensor.layout() == c10::kStrided &&
                         tensor.is_non_overlapping_and_dense() && tensor.is_floating_point() &&
                         tensor.dtype() == head.dtype() && tensor.device() == head.device();
      if (!plain || !(one_route || same_layout(tensor, first[i].toTensor()))) return {};
      sizes[i] += static_cast<Bytes>(tensor.nbytes());
    }
  }
  return sizes;
}

c10::IValue part_of(const c10::IValue& whole, std::size_t from, std::size_t to) {
  if (!whole.isList() || whole.toListRef().empty()) return whole;
  c10::impl::GenericList part(whole.toList().elementType());
  for (const c10::IValue& item : whole.toListRef().slice(from, to - from)) part.push_back(item);
  return part;
}

}  // namespace

bool run_in_parts(const OperatorTraits& traits, c10::Stack& stack, Bytes largest,
                  c10::function_ref<void(c10::Stack&)> run) {
  const c10::ArrayRef<c10::IValue> arguments = torch::jit::last(stack, traits.argument_count);
  if (!traits.splits || !arguments.front().isTensorList()) return false;
  const std::vector<Bytes> sizes = sizes_if_uniform(arguments, traits.fused);
  std::vector<std::size_t> ends;
  Bytes sum = 0;
  for (std::size_t i = 0; i < sizes.size(); sum += sizes[i++]) {
    if (sum == 0 || sum + sizes[i] <= largest) continue;
    ends.push_back(i);
    sum = 0;
  }
  if (ends.empty()) return false;
  ends.push_back(sizes.size());

  c10::Stack results;
  std::size_t from = 0;
  for (const std::size_t to : ends) {
    c10::Stack part;
    for (int i = 0; i < traits.argument_count; ++i) {
      part.push_back(
          i == traits.scalars_argument && arguments[i].isTensor()
              ? arguments[i].toTensor().slice(0, static_cast<Bytes>(from), static_cast<Bytes>(to))
              : part_of(arguments[i], from, to));
    }
    run(part);
    for (std::size_t i = 0; i < results.size(); ++i) results[i].toList().append(part[i].toList());
    if (from == 0) results = std::move(part);
    from = to;
  }
  torch::jit::drop(stack, traits.argument_count);
  stack.insert(stack.end(), results.begin(), results.end());
  return true;
}

}  // namespace ebbtide
