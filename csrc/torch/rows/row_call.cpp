#include "rows/row_call.h"

#include <c10/util/accumulate.h>

#include <numeric>

namespace ebbtide {
namespace {

// CUDA's general reductions choose their launch in ATen/native/cuda/Reduce.cuh. A thread block's
// shape stops changing at 512 lines, and at 32 if they are wide. Lines that give each of its 512
// threads 256 values are also split between thread blocks, unless there are more lines than the
// device runs blocks at once. That is four for each multiprocessor.
std::int64_t least_lines_for_device_reduction(std::int64_t width) {
  constexpr std::int64_t kSplitBetweenBlocks = std::int64_t{255} * 512;
  if (width > kSplitBetweenBlocks) return 1024;
  return width >= 4096 ? 32 : 512;
}

}  // namespace

std::int64_t RowCall::rows() const {
  return c10::multiply_integers(shape.begin(), shape.begin() + split + 1);
}

std::int64_t RowCall::lines_per_row() const {
  return c10::multiply_integers(shape.begin() + split + 1, shape.end());
}

std::int64_t RowCall::row_span() const {
  std::int64_t span = lines_per_row() * std::max(width, results.front().width);
  for (const RowArgument& argument : arguments) {
    if (argument.role != RowArgument::Role::kRows || argument.layout.sizes()[split] == 1) continue;
    span = std::max(span, argument.layout.strides()[split]);
  }
  return span;
}

Bytes RowCall::widest_item() const {
  auto widest = static_cast<Bytes>(results.front().dtype.itemsize());
  if (results.front().width < width) widest = 1;
  for (const RowArgument& argument : arguments) {
    const c10::IntArrayRef sizes = argument.layout.sizes();
    const bool wide = !has_last_dimension || (sizes.size() > shape.size() && sizes.back() == width);
    if (argument.role != RowArgument::Role::kWhole && wide) {
      widest = std::max(widest, argument.layout.item());
    }
  }
  return widest;
}

std::int64_t RowCall::row_multiple() const {
  return alignment() / std::gcd(alignment(), lines_per_row() * width);
}

std::int64_t RowCall::least_rows() const {
  if (traits->kind != RowTraits::Kind::kReduction) return 1;
  // On the CPU, threads share out the lines, unless there is only one.
  const std::int64_t lines = on_cpu ? 2 : least_lines_for_device_reduction(width);
  return (lines + lines_per_row() - 1) / lines_per_row();
}

RowCall::Rows RowCall::widen(Rows wanted) const {
  const std::int64_t run = round_down(wanted.first, run_length());
  const std::int64_t start = round_down(wanted.first - run, row_multiple());
  const std::int64_t end =
      std::min(run_length(), std::max(wanted.end() - run, start + least_rows()));
  const std::int64_t first =
      std::min(start, round_down(std::max<std::int64_t>(end - least_rows(), 0), row_multiple()));
  return {run + first, end - first};
}

void RowCall::cut_for(Bytes block) {
  split = 0;
  while (split + 1 < std::ssize(shape) && row_span() * widest_item() > block) ++split;
  const bool sums =
      traits->kind == RowTraits::Kind::kSoftmax || traits->kind == RowTraits::Kind::kReduction;
  const auto is_misaligned = [&] { return !on_cpu && sums && run_length() % row_multiple() != 0; };
  while (split > 0 && (run_length() < least_rows() || is_misaligned())) --split;
}

Dims RowCall::block_sizes(Rows rows) const {
  Dims sizes = shape;
  std::fill_n(sizes.begin(), split, 1);
  sizes[split] = rows.count;
  if (has_last_dimension) sizes.push_back(width);
  return sizes;
}

std::optional<TensorLayout> RowCall::part_of(const RowArgument& argument, Rows rows,
                                             std::int64_t* place) const {
  if (argument.role == RowArgument::Role::kWhole) return argument.layout;
  if (place != nullptr) *place = argument.start;
  TensorLayout part = argument.layout;
  std::int64_t rest = rows.first;
  for (int dim = split; dim >= 0; rest /= shape[dim--]) {
    const std::int64_t first = rest % shape[dim];
    const std::int64_t start = dim == placed_along ? argument.start : 0;
    const std::int64_t from = std::max(first, start);
    const std::int64_t to =
        std::min(first + (dim == split ? rows.count : 1), start + part.sizes()[dim]);
    if (from >= to) return std::nullopt;
    part.narrow(dim, from - start, to - from);
    if (dim == placed_along && place != nullptr) *place = from - first;
  }
  return part;
}

}  // namespace ebbtide
