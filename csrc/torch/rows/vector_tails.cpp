#include "rows/vector_tails.h"

#include <ATen/Parallel.h>
#include <ATen/TensorIterator.h>
#include <ATen/ops/ones.h>

namespace ebbtide {
namespace {

// A multiple of every vector loop's step, and too few elements to be shared between threads.
constexpr std::int64_t kVectorPeriod = 256;

struct Stretch {
  std::int64_t from = 0;
  std::int64_t to = 0;

  Stretch tail() const { return {to - (to - from) % kVectorPeriod, to}; }
  Stretch body() const { return {from, tail().from}; }
  Stretch within(Stretch other) const {
    return {std::max(from, other.from), std::min(to, other.to)};
  }
  std::int64_t size() const { return to - from; }
  bool operator==(const Stretch&) const = default;
};

// As at::parallel_for shares them out.
std::vector<Stretch> threads_stretches(const RowCall& call, Stretch all) {
  constexpr std::int64_t kLeastSharedByGelu = 16385;
  const bool gelu = call.traits->info.name.starts_with("aten::gelu") &&
                    !call.traits->info.name.ends_with("backward");
  const std::int64_t most = gelu && all.size() >= kLeastSharedByGelu
                                ? all.size()
                                : at::divup(all.size(), at::internal::GRAIN_SIZE);
  const std::int64_t each =
      at::divup(all.size(), std::min<std::int64_t>(at::get_num_threads(), most));
  std::vector<Stretch> stretches;
  for (std::int64_t from = all.from; from < all.to; from += each) {
    stretches.push_back({from, std::min(from + each, all.to)});
  }
  return stretches;
}

// Computes some of the block's elements as those from `place` on, in a call of that length.
void compute_again(const RowCall& call, const Tensors& parts, const at::Tensor& result,
                   Stretch elements, std::int64_t place, std::int64_t length) {
  if (elements.size() <= 0) return;
  Tensors padded = parts;
  for (std::size_t i = 0; i < parts.size(); ++i) {
    if (call.arguments[i].role == RowArgument::Role::kWhole) continue;
    padded[i] = at::ones({length}, parts[i].options().requires_grad(false));
    padded[i]
        .narrow(0, place, elements.size())
        .copy_(parts[i].view(-1).narrow(0, elements.from, elements.size()));
  }
  const at::Tensor again = run_stock_kernel(call, padded).front().view(-1);
  result.narrow(0, elements.from, elements.size()).copy_(again.narrow(0, place, elements.size()));
}

}  // namespace

void match_vector_tails(const RowCall& call, RowCall::Rows rows, const Tensors& parts,
                        const at::Tensor& result) {
  const std::int64_t row = call.row_elements(0);
  const Stretch block{rows.first * row, rows.end() * row};
  const std::vector<Stretch> of_whole = threads_stretches(call, {0, call.rows() * row});
  const std::vector<Stretch> of_block = threads_stretches(call, block);
  const auto in_block = [&](Stretch stretch) {
    return Stretch{stretch.from - block.from, stretch.to - block.from};
  };
  for (const Stretch whole : of_whole) {
    if (whole.within(block).size() <= 0) continue;
    for (const Stretch own : of_block) {
      compute_again(call, parts, result, in_block(own.tail().within(whole.body())), 0,
                    kVectorPeriod);
    }
    const Stretch tail = whole.tail().within(block);
    compute_again(call, parts, result, in_block(tail),
                  kVectorPeriod + tail.from - whole.tail().from,
                  kVectorPeriod + whole.tail().size());
  }
}

}  // namespace ebbtide
