#pragma once

#include <unordered_map>

#include "rows/row_node.h"

namespace ebbtide {

// How a chain is cut into blocks: equal ones, as large as its most demanding operator needs.
class BlockSchedule {
 public:
  // `block` is as in Place::block_size.
  BlockSchedule(std::shared_ptr<const RowNode> root, Bytes block);

  const std::shared_ptr<const RowNode>& root() const { return root_; }
  // The first is at row 0, and each other at the end of the one before.
  RowCall::Rows block_at(std::int64_t first) const;
  // Rows that overlap the first block, but start elsewhere. Empty if there is only one place.
  std::optional<RowCall::Rows> sample() const;

  Bytes result_bytes() const;
  Bytes scratch_bytes() const { return scratch_; }
  Hash signature() const { return signature_; }
  // How many arguments in the chain have this node or leaf as their source.
  int readers(const void* source) const { return readers_.at(source); }
  // As in RowChain.
  bool can_overwrite(const Version& leaf) const;

 private:
  void survey(const RowNode& node);

  std::shared_ptr<const RowNode> root_;
  std::unordered_map<const void*, int> readers_;
  Hash signature_ = 0;
  int nodes_ = 0;
  Bytes widest_item_ = 1;
  std::int64_t least_elements_ = 1;
  std::int64_t step_ = 1;
  Bytes scratch_ = 0;
};

// Calls `visit` with the part of each run that holds some of those bytes of the call's result.
template <typename Visit>
void for_each_run(const RowCall& call, ByteRange bytes, Visit visit) {
  const std::int64_t end = round_up(bytes.end, call.row_bytes()) / call.row_bytes();
  for (std::int64_t first = bytes.begin / call.row_bytes(); first < end;) {
    const std::int64_t next =
        std::min(end, round_down(first, call.run_length()) + call.run_length());
    visit(RowCall::Rows{first, next - first});
    first = next;
  }
}

}  // namespace ebbtide
