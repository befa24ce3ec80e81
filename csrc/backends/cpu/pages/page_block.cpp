#include "backends/cpu/pages/page_block.h"

#include <algorithm>
#include <cerrno>
#include <cstring>

namespace ebbtide {

using os::Access;
using os::Sharing;

std::unique_ptr<PageBlock> PageBlock::allocate(Memory& memory, Bytes size) {
  Frames frames = memory.arena.take(size);
  std::unique_ptr<PageBlock> block(new PageBlock(memory, frames.span()));
  block->frames_ = std::move(frames);
  return block;
}

std::unique_ptr<PageBlock> PageBlock::allocate_swapped_out(Memory& memory, Bytes size,
                                                           SpillFile& file) {
  Extent extent = file.reserve(size, SpillFile::Use::kMappedFirst);
  std::unique_ptr<PageBlock> block(new PageBlock(memory, os::reserve(size)));
  block->resident_ = false;
  block->guard_.hold(Access::kNone);
  block->map_view(block->extent_.emplace(std::move(extent)), Sharing::kShared, Access::kReadWrite);
  block->guard_.mark_open();
  block->list_view();
  return block;
}

std::unique_ptr<PageBlock> PageBlock::over(Memory& memory, os::Span foreign) {
  const Bytes address = os::address_of(foreign.data);
  const Bytes skipped = round_up(address, os::page_size()) - address;
  const os::Span pages = foreign.part(skipped, round_down(foreign.size - skipped, os::page_size()));
  std::unique_ptr<PageBlock> block(new PageBlock(memory, pages));
  block->adopted_ = true;
  block->exposed_ = true;  // an address taken earlier leaves no mark
  return block;
}

std::unique_ptr<PageBlock> PageBlock::adopt(Memory& memory, os::Span foreign) {
  std::unique_ptr<PageBlock> block = over(memory, foreign);
  block->untouched_ = block->size() - os::resident_bytes(block->span_);
  memory.arena.account(block->accounted(), [] {});
  return block;
}

PageBlock::~PageBlock() {
  if (donated_) return;
  if (!resident_) memory_.views.remove(span_);
  if (adopted_) {
    memory_.arena.account(-accounted(), [] {});
  } else if (!resident_) {
    os::unmap(span_);
  } else if (guard_.open()) {
    memory_.arena.give(std::move(frames_));
  } else {
    memory_.arena.account(-span_.size, [&] { frames_ = Frames(); });
  }
}

bool PageBlock::restore_foreign() noexcept {
  if (resident_ && !guard_.open()) return false;
  try {
    // Also for resident pages: the other allocator might keep them, and they would count.
    memory_.views.remove(span_);
    memory_.arena.account(-accounted(), [&] { os::map_anonymous(span_); });
    resident_ = false;
  } catch (const std::system_error&) {
    return resident_;
  }
  return true;
}

Bytes PageBlock::swap_out(SpillFile& file) {
  begin_swap_out();
  return in_file_ && try_leave_for_its_file() ? 0 : finish_swap_out(file);
}

void PageBlock::begin_swap_out() {
  if (!guard_.hold()) extent_.reset();
}

Bytes PageBlock::finish_swap_out(SpillFile& file) {
  const bool clean = extent_.has_value();
  try {
    if (!clean) extent_.emplace(file.reserve(span_.size)).write(span_);
    replace_frames_with_view();
  } catch (...) {
    extent_.reset();
    guard_.open();
    throw;
  }
  resident_ = in_file_ = false;
  guard_.mark_open();
  list_view();
  return clean ? 0 : span_.size;
}

template <typename Cover>
void PageBlock::give_up_frames(bool recycle, Cover cover) {
  if (recycle && frames_.try_vacate(cover)) {
    if (os::try_protect(frames_.span(), Access::kReadWrite)) {
      memory_.arena.give(std::move(frames_));
    } else {
      memory_.arena.account(-span_.size, [&] { frames_ = Frames(); });
    }
    return;
  }
  // One atomic step, which loses the pages to the kernel.
  memory_.arena.account(-accounted(), cover);
  untouched_ = 0;
  frames_.release();
}

void PageBlock::replace_frames_with_view() {
  const bool recycle = !exposed_ && os::features().dontunmap;
  // Between the move and the mapping the span would read as zeros, so readers must wait too.
  if (recycle) os::protect(span_, Access::kNone);
  const Sharing sharing = extent_->seen_by_child() ? Sharing::kPrivate : Sharing::kShared;
  give_up_frames(recycle, [&] { map_view(*extent_, sharing, Access::kReadWrite); });
}

void PageBlock::drop() {
  extent_.reset();
  guard_.hold(Access::kNone);
  try {
    give_up_frames(os::features().dontunmap, [&] { os::map_nothing(span_); });
  } catch (...) {
    guard_.open();
    throw;
  }
  resident_ = false;
  guard_.mark_absent();
}

void PageBlock::refill(Block& donor) {
  auto& from = dynamic_cast<PageBlock&>(donor);
  from.prepare_write();
  if (from.guard_.armed() || !from.frames_.try_move_over(span_)) {
    throw os::Error("mremap", ENOMEM);
  }
  frames_ = std::move(from.frames_);
  from.donated_ = true;
  resident_ = true;
  guard_.mark_open();
}

Bytes PageBlock::swap_in() {
  in_file_ ? load_from_its_file() : finish_swap_in(begin_swap_in());
  return in_file_ ? 0 : span_.size;
}

PageBlock::Arrival PageBlock::begin_swap_in() {
  Arrival arrival{.frames = memory_.arena.take(span_.size)};
  try {
    arrival.was_armed = guard_.hold();
    arrival.in_file = !view_is_private() || os::matches_its_file(span_);
  } catch (...) {
    guard_.open();
    memory_.arena.give(std::move(arrival.frames));
    throw;
  }
  return arrival;
}

void PageBlock::finish_swap_in(Arrival arrival) {
  Frames& frames = arrival.frames;
  try {
    if (!arrival.in_file) {
      copy_view_to(frames.span());
    } else if (!arrival.filled) {
      extent_->read(frames.span());
    }
    replace_view_with(std::exchange(frames, Frames()));
  } catch (...) {
    if (frames.size() > 0) memory_.arena.give(std::move(frames));
    arrival.was_armed ? guard_.arm() : void(guard_.open());
    throw;
  }
  resident_ = true;
  guard_.set_shared_file(nullptr);
  // RLIMIT_DATA does not count read-only pages, so under one a guard might fail to open.
  if (!arrival.in_file || exposed_ || extent_->file()->inherited() || os::data_limit()) {
    extent_.reset();
    guard_.open();
  } else {
    guard_.arm();
  }
}

void PageBlock::copy_view_to(os::Span target) const {
  for (Bytes done = 0; done < span_.size; done += os::kHugePage) {
    const os::Span chunk = span_.part(done, std::min(os::kHugePage, span_.size - done));
    std::memcpy(target.data + done, chunk.data, chunk.size);
    os::drop_pages(chunk, Sharing::kPrivate);
  }
}

void PageBlock::replace_view_with(Frames frames) {
  memory_.views.remove(span_);
  // The pages arrive read-only, or a store could land before the guard is armed.
  if (os::try_protect(frames.span(), Access::kRead) && frames.try_move_over(span_)) {
    // Adopted pages need not line up with huge pages, so they are never recycled.
    if (adopted_) frames.release();
    frames_ = std::move(frames);
    return;
  }
  memory_.arena.account(-span_.size, [&] { frames = Frames(); });
  list_view();
  throw os::Error("mremap", ENOMEM);
}

void PageBlock::populate() {
  if (untouched_ == 0) return;
  const Bytes absent = std::exchange(untouched_, 0);
  in_file_ ? fault_in(absent) : memory_.arena.account(absent, [&] { os::populate(span_); });
}

// The reader may write after all, and the program may have removed the handler since.
void PageBlock::prepare_read() noexcept {
  if (guard_.armed()) Guard::install_handler();
}

void PageBlock::prepare_write() noexcept {
  if (!resident_ && !extent_) return;  // dropped
  if (guard_.open() && resident_) extent_.reset();
}

void PageBlock::expose() noexcept {
  // Until now no system call had the address, or else it met the armed guard anyway.
  const bool may_protect = !std::exchange(exposed_, true) || guard_.armed();
  if (resident_) prepare_write();
  if (may_protect && !resident_ && extent_ && !extent_->seen_by_child()) share_view();
  prepare_read();
}

}  // namespace ebbtide
