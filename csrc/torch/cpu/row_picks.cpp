#include "cpu/row_picks.h"

#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/Tensor.h>
#include <ATen/ops/empty.h>

#include "cpu/allocator.h"
#include "cpu/storages.h"
#include "engine_registry.h"

namespace ebbtide {
namespace {

// The headroom covers it.
constexpr Bytes kMappedByOnePart = 16 * kMiB;

bool is_plain_in_ram(const at::Tensor& tensor) {
  return tensor.defined() && tensor.is_cpu() && tensor.layout() == c10::kStrided &&
         !tensor.is_quantized() && !tensor.is_nested() &&
         !tensor.key_set().has(c10::DispatchKey::Python) && tensor.is_contiguous();
}

// Undefined unless it picks along the first dimension alone.
at::Tensor picks_of(c10::ArrayRef<c10::IValue> arguments) {
  if (arguments[1].isInt()) {
    const at::Tensor& picks = arguments[2].toTensor();
    return arguments[1].toInt() == 0 && picks.dim() == 1 ? picks : at::Tensor();
  }
  const auto indices = arguments[1].toListRef();
  return indices.size() == 1 && indices[0].isTensor() ? indices[0].toTensor() : at::Tensor();
}

}  // namespace

bool picks_rows(const c10::FunctionSchema& schema) {
  return (schema.name() == "aten::index_select" && schema.overload_name().empty()) ||
         (schema.name() == "aten::index" && schema.overload_name() == "Tensor");
}

bool try_pick_in_parts(c10::Stack& stack, int argument_count,
                       c10::function_ref<void(c10::Stack&)> run_part) {
  const c10::ArrayRef<c10::IValue> arguments = torch::jit::last(stack, argument_count);
  const at::Tensor& table = arguments[0].toTensor();
  if (!is_plain_in_ram(table) || table.dim() == 0 ||
      std::cmp_less_equal(table.nbytes(), kMappedByOnePart)) {
    return false;
  }
  c10::StorageImpl& storage = *table.storage().unsafeGetStorageImpl();
  const at::Tensor picks = picks_of(arguments);
  const Bytes row = static_cast<Bytes>(table.nbytes()) / table.size(0);
  const Bytes step = std::max<Bytes>(kMappedByOnePart / (os::kHugePage + row), 1);
  if (is_managed(pointer_of(&storage)) || !is_plain_in_ram(picks) || picks.numel() <= step ||
      (picks.scalar_type() != at::kLong && picks.scalar_type() != at::kInt) ||
      !EngineRegistry::cpu().streams_from_file(bytes_of(storage))) {
    return false;
  }

  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  std::vector<std::int64_t> shape = picks.sizes().vec();
  shape.insert(shape.end(), table.sizes().begin() + 1, table.sizes().end());
  at::Tensor result = at::empty(shape, table.options());
  const at::Tensor rows = result.flatten(0, picks.dim() - 1);
  const at::Tensor all = picks.view(-1);
  for (Bytes first = 0; first < all.numel(); first += step) {
    const at::Tensor some = all.slice(0, first, first + step);
    c10::Stack part = arguments.vec();
    part.back() = argument_count == 3 ? c10::IValue(some)
                                      : c10::IValue(c10::List<std::optional<at::Tensor>>({some}));
    run_part(part);
    rows.slice(0, first, first + step).copy_(part.back().toTensor());
  }
  torch::jit::drop(stack, argument_count);
  stack.emplace_back(std::move(result));
  return true;
}

}  // namespace ebbtide
