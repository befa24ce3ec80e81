#include "rows/row_kernel.h"

#include <ATen/core/Reduction.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/nll_loss_forward.h>
#include <ATen/ops/zeros.h>

#include "rows/vector_tails.h"

namespace ebbtide {
namespace {

Tensors call_with(const RowCall& call, c10::Stack stack, const Tensors& parts) {
  for (std::size_t i = 0; i < parts.size(); ++i) stack[call.arguments[i].index] = parts[i];
  if (call.traits->in_place) stack.front() = parts.front().clone(c10::MemoryFormat::Contiguous);
  call.traits->op.callBoxed(stack);
  Tensors results;
  for (c10::IValue& result : stack) results.push_back(std::move(result).toTensor());
  return results;
}

at::Tensor put_in_place(const RowCall& call, RowCall::Rows rows, const Tensors& parts,
                        c10::Device device) {
  at::Tensor block = at::empty(call.block_sizes(rows),
                               at::TensorOptions(device).dtype(call.results.front().dtype));
  std::int64_t covered = 0;
  for (const at::Tensor& part : parts) covered += part.defined() ? part.numel() : 0;
  if (covered < block.numel()) block.zero_();
  for (std::size_t i = 0; i < parts.size(); ++i) {
    std::int64_t place = 0;
    if (!call.part_of(call.arguments[i], rows, &place)) continue;
    block.narrow(call.placed_along, place, parts[i].size(call.placed_along)).copy_(parts[i]);
  }
  return block;
}

}  // namespace

Tensors run_stock_kernel(const RowCall& call, const Tensors& parts) {
  return call_with(call, call.others, parts);
}

Tensors run_rows(const RowCall& call, RowCall::Rows rows, const Tensors& parts,
                 c10::Device device) {
  if (call.traits->only_places()) return {put_in_place(call, rows, parts, device).view(-1)};
  if (call.traits->kind == RowTraits::Kind::kLoss) {
    c10::Stack stack = call.others;
    stack[call.traits->argument("reduction")] = std::int64_t{at::Reduction::None};
    return {call_with(call, std::move(stack), parts).front()};
  }
  Tensors results = run_stock_kernel(call, parts);
  for (at::Tensor& result : results) result = result.contiguous().view(-1);
  if (call.on_cpu && call.flat) match_vector_tails(call, rows, parts, results.front());
  return results;
}

Tensors finish_loss(const RowCall& call, const at::Tensor& terms, const at::Tensor& target) {
  const std::int64_t reduction = call.others[call.traits->argument("reduction")].toInt();
  if (reduction == at::Reduction::None) return {terms, at::zeros({}, terms.options())};
  const std::int64_t ignored = call.others[call.traits->argument("ignore_index")].toInt();
  // Each row's class is the one column, 0, or else 1, which is ignored.
  const auto [loss, total_weight] = at::nll_loss_forward(
      terms.neg().view({-1, 1}), target.eq(ignored).to(at::kLong), std::nullopt, reduction, 1);
  return {loss, total_weight};
}

}  // namespace ebbtide
