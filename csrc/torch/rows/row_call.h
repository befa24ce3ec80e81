#pragma once

#include "replay/tensor_copy.h"
#include "rows/row_traits.h"

namespace ebbtide {

using Dims = c10::SmallVector<std::int64_t, 5>;

struct RowArgument {
  enum class Role {
    kRows,   // its layout has the call's leading dimensions, and perhaps one more
    kWhole,  // the same for every row, as a scalar or a norm's weight is
    kShape,  // like kRows, but its elements are not read
  };

  int index = 0;
  Role role = Role::kRows;
  TensorLayout layout;
  std::int64_t start = 0;  // of a piece that is put in place, along that dimension
};

struct RowResult {
  caffe2::TypeMeta dtype;
  std::int64_t width = 1;
  bool has_last_dimension = true;
};

// One call of a row-wise operator, without its tensors' bytes.
//
// Its *leading* dimensions are those along which it can be cut. A block has one index in each
// before `split`, a range in that one, and all of the rest. So here a *row* is one index in
// `split`, and a *run* is the rows that share the indices before it. Every result is contiguous.
struct RowCall {
  struct Rows {
    std::int64_t first = 0;
    std::int64_t count = 0;

    std::int64_t end() const { return first + count; }
  };

  std::int64_t run_length() const { return shape[split]; }
  std::int64_t rows() const;
  // The indices of the leading dimensions after `split`.
  std::int64_t lines_per_row() const;
  std::int64_t row_elements(std::size_t result) const {
    return lines_per_row() * results[result].width;
  }
  Bytes row_bytes() const {
    return row_elements(0) * static_cast<Bytes>(results.front().dtype.itemsize());
  }
  // The most elements that one row spans, in any argument or result.
  std::int64_t row_span() const;
  Bytes widest_item() const;

  // Kernels pick their code by alignment, so a block starts at a multiple of this many elements.
  std::int64_t alignment() const { return on_cpu ? 16 : 64; }
  // Blocks that start at multiples of this, within a run, keep the alignment of the whole.
  std::int64_t row_multiple() const;
  // With fewer, the kernel would pick another order for its sums.
  std::int64_t least_rows() const;
  // Of rows within one run: the block that is computed for them.
  Rows widen(Rows wanted) const;
  // Chooses `split`.
  void cut_for(Bytes block);

  // What those rows read of an argument. Empty for a piece that lies elsewhere. `place` gets its
  // position in the block, along `placed_along`.
  std::optional<TensorLayout> part_of(const RowArgument& argument, Rows rows,
                                      std::int64_t* place = nullptr) const;
  Dims block_sizes(Rows rows) const;

  const RowTraits* traits = nullptr;
  bool on_cpu = true;
  c10::Stack others{};  // its arguments, with None for each tensor, and -1 for a dimension
  std::vector<RowArgument> arguments{};
  Dims shape{};  // leading dimensions, merged where all arguments allow
  int split = 0;
  std::int64_t width = 1;  // of the last dimension, if that is not a leading one
  bool has_last_dimension = true;
  int placed_along = 0;
  bool flat = false;  // it is pointwise, and all its arguments are contiguous or scalars

  Dims leading_sizes{};   // as the program sees them
  Dims result_strides{};  // empty if they are the usual ones
  // Until a proof has shown them, only a guess at the first.
  std::vector<RowResult> results{};
  Hash key = 0;  // see Slicer::Request
};

}  // namespace ebbtide
