// A block over a private mapping of a file, such as a checkpoint's weights.
#include "memory/page_block.h"

namespace ebbtide {

std::unique_ptr<PageBlock> PageBlock::adopt_mapped(Memory& memory, os::Span foreign) {
  std::unique_ptr<PageBlock> block = over(memory, foreign);
  block->mapped_ = block->in_file_ = true;
  block->untouched_ = os::absent_bytes(block->span_);
  memory.arena.account(block->accounted(), [] {});
  return block;
}

// With the guard held, so that no store comes between the check and the discarding.
bool PageBlock::try_leave_for_its_file() {
  if (!os::matches_its_file(span_)) return false;
  memory_.arena.account(-accounted(), [&] { os::drop_pages(span_, os::Sharing::kShared); });
  untouched_ = 0;
  resident_ = false;
  guard_.open();
  memory_.views.add(span_);
  return true;
}

void PageBlock::load_from_its_file() {
  memory_.views.remove(span_);
  // The disk is waited for outside the arena's lock. Until then the pages count twice.
  os::try_fault_in(span_, os::Access::kRead);
  memory_.arena.account(span_.size, [] {});
  resident_ = true;
}

std::optional<Extent> PageBlock::leave_mapping() noexcept {
  try {
    if (in_file_) guard_.hold();
    if (in_file_) try_leave_for_its_file();
  } catch (const std::exception&) {
    // The pages stay until the file is unmapped, as they would have.
  }
  guard_.open();
  memory_.views.remove(span_);
  return resident_ ? std::nullopt : std::move(extent_);
}

}  // namespace ebbtide
