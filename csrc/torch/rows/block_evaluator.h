#pragma once

#include "rows/block_schedule.h"
#include "rows/place.h"
#include "rows/row_kernel.h"

namespace ebbtide {

// Computes one block of a chain. Each operator asks its sources for the bytes that its rows read,
// so any view may lie between two operators. It lives within one Place::launch, since a leaf's
// address may change between two.
class BlockEvaluator {
 public:
  BlockEvaluator(const Place& place, Operation& operation, const BlockSchedule& schedule)
      : place_(place), operation_(operation), schedule_(schedule) {}

  // The flat results of just these rows, which lie within one run.
  Tensors compute(const RowNode& node, RowCall::Rows rows);
  // What they read of one argument. Undefined for a piece that lies elsewhere.
  at::Tensor argument(const RowNode& node, std::size_t index, RowCall::Rows rows);

 private:
  // Some bytes of a storage that need not exist. They are aligned as they would be in it.
  struct Part {
    c10::Storage storage;
    ByteRange bytes;
  };
  struct Shared {
    Part part;
    int readers_left = 0;
  };

  Part fetch(const RowNode::Source& source, ByteRange bytes);
  Part fetch_shared(const void* source, ByteRange bytes, c10::function_ref<Part()> make);
  Part compute_bytes(const RowNode& node, ByteRange bytes);
  Part read_leaf(const Version& leaf, ByteRange bytes);
  at::Tensor allocate(c10::IntArrayRef sizes, caffe2::TypeMeta dtype) const;

  const Place& place_;
  Operation& operation_;
  const BlockSchedule& schedule_;
  std::unordered_map<const void*, Shared> shared_;
};

}  // namespace ebbtide
