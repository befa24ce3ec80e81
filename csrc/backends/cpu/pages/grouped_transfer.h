#pragma once

#include "backends/cpu/pages/page_block.h"

namespace ebbtide {

// Moving several blocks with one copy. If that copy fails, each block makes its own, so that an
// error belongs to one block, and a disk that has room for some of them takes those.

// One block's part. Each succeeds or fails as it would alone.
struct BlockMove {
  PageBlock* block = nullptr;
  Bytes carried = 0;
  std::exception_ptr error{};
};

// Those that need a write share one. Together they must fit the file's `largest_group`.
void swap_out_together(std::span<BlockMove> moves, SpillFile& file);
// Those that lie side by side in the file share a read.
void swap_in_together(std::span<BlockMove> moves);

}  // namespace ebbtide
