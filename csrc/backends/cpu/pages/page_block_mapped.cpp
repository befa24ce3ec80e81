// A block over a private mapping of a file, such as a checkpoint's weights.
#include <algorithm>
#include <tuple>

#include "backends/cpu/pages/page_block.h"

namespace ebbtide {

std::unique_ptr<PageBlock> PageBlock::adopt_mapped(Memory& memory, os::Span foreign) {
  std::unique_ptr<PageBlock> block = over(memory, foreign);
  block->mapped_ = block->in_file_ = true;
  block->untouched_ = os::absent_bytes(block->span_);
  memory.arena.account(block->accounted(), [] {});
  memory.files.claim(block->span_);
  memory.files.count_claimed(block->span_, block->accounted());
  return block;
}

// With the guard held, so that no store comes between the check and the discarding.
bool PageBlock::try_leave_for_its_file() {
  const bool unchanged = os::matches_its_file(span_);
  if (unchanged) memory_.arena.account(-accounted(), [&] { os::discard(span_); });
  memory_.files.disclaim(span_);  // a changed one is about to leave for the spill file
  if (!unchanged) return false;
  untouched_ = 0;
  resident_ = false;
  guard_.open();
  memory_.views.add(span_, guard_);
  return true;
}

void PageBlock::load_from_its_file() {
  memory_.files.claim(span_);
  memory_.views.remove(span_);
  fault_in(span_.size);
  resident_ = true;
}

// In steps, so that the arena gives up spare pages as these come, and is never locked for long.
void PageBlock::fault_in(Bytes absent) {
  for (Bytes done = 0; done < span_.size; done += os::kHugePage) {
    const os::Span part = span_.part(done, std::min(os::kHugePage, span_.size - done));
    const Bytes counted = std::min(part.size, absent);
    absent -= counted;
    memory_.views.note_own_mapping();
    memory_.arena.account(counted, [&] { os::try_fault_in(part, os::Access::kRead); });
    memory_.files.count_claimed(span_, counted);
    memory_.views.note_own_mapping();
  }
}

std::optional<Extent> PageBlock::leave_mapping(SpillFile* file) noexcept {
  try {
    if (resident_ && file != nullptr) {
      swap_out(*file);
    } else if (in_file_) {
      guard_.hold();
      std::ignore = try_leave_for_its_file();
    }
    prepare_fork(true);  // private, as the mapping was
  } catch (const std::exception&) {
    // The pages stay until the file is unmapped, as they would have.
  }
  guard_.open();
  memory_.views.remove(span_);
  memory_.files.disclaim(span_);
  return resident_ ? std::nullopt : std::move(extent_);
}

}  // namespace ebbtide
