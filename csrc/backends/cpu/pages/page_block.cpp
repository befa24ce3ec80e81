#include "backends/cpu/pages/page_block.h"

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <tuple>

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

std::unique_ptr<PageBlock> PageBlock::allocate_dropped(Memory& memory, Bytes size) {
  std::unique_ptr<PageBlock> block(new PageBlock(memory, os::reserve(size)));
  block->resident_ = false;
  block->dropped_ = true;
  block->guard_.hold(Access::kNone);
  block->guard_.mark_absent();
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
  guard_.unwatch();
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
  give_up_frames(recycle, [&] { map_view(*extent_, sharing, guard_.open_access()); });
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
  dropped_ = true;
  guard_.mark_absent();
}

void PageBlock::refill(PageBlock& from) {
  from.unwatch();
  from.prepare_write();
  // Watched pages arrive read-only, or a store could land before the guard is armed.
  if (guard_.watched()) os::protect(from.span_, Access::kRead);
  if (from.guard_.armed() || !from.frames_.try_move_over(span_)) {
    std::ignore =
        os::try_protect(from.span_, from.guard_.armed() ? Access::kRead : Access::kReadWrite);
    throw os::Error("mremap", ENOMEM);
  }
  frames_ = std::move(from.frames_);
  from.donated_ = true;
  resident_ = true;
  dropped_ = false;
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

void PageBlock::watch() {
  if (guard_.watched()) return;
  if (dropped_) return guard_.watch();
  if (!guard_.hold() && resident_) extent_.reset();
  guard_.watch();
  guard_.arm();
}

void PageBlock::unwatch() noexcept {
  if (!guard_.watched()) return;
  guard_.unwatch();
  if (!resident_ && !dropped_) guard_.open();
}

void PageBlock::open_window(int threads, std::int64_t most_moves) noexcept {
  if (!resident_ && extent_ && !view_is_private() && !guard_.watched()) {
    guard_.open_window(threads, most_moves);
  }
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
  if (!resident_ && !extent_) return;
  if (guard_.open() && resident_) extent_.reset();
}

void PageBlock::expose() noexcept {
  guard_.close_window();
  unwatch();
  // Until now no system call had the address, or else it met the armed guard anyway.
  const bool may_protect = !std::exchange(exposed_, true) || guard_.armed();
  if (resident_) prepare_write();
  if (may_protect && !resident_ && extent_ && !extent_->seen_by_child()) share_view();
  prepare_read();
}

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

void PageBlock::map_view(const Extent& extent, os::Sharing sharing, os::Access access) {
  extent.map(span_, sharing, access);
  sharing_ = sharing;
  const bool shared = sharing == os::Sharing::kShared;
  guard_.set_shared_file(shared ? &extent.os_file() : nullptr, extent.offset());
}

void PageBlock::prepare_fork(bool must_stay_writable) noexcept {
  if (resident_ || !extent_) return;
  // RLIMIT_DATA counts a private view once it is writable, so under one that waits for a store.
  const bool writable = must_stay_writable || !os::data_limit();
  if (view_is_private()) return;
  const os::Access access = writable ? guard_.open_access() : os::Access::kRead;
  memory_.views.remove(span_);  // or the new view's stores could be dropped as a shared one's pages
  try {
    // No protection is needed: a store goes either to the file or to the new view's own pages.
    guard_.hold(access);
    if (!guard_.turned_private()) map_view(*extent_, os::Sharing::kPrivate, access);
    writable ? guard_.mark_open() : guard_.arm();
  } catch (const std::exception&) {
    // Out of mappings. The view stays shared, which is wrong only if both processes store to it.
    guard_.open();
  }
  list_view();
}

bool PageBlock::can_share_view() const {
  return !resident_ && extent_ && view_is_private() && !extent_->file()->inherited() &&
         !(extent_->seen_by_child() && os::matches_its_file(span_));
}

void PageBlock::share_view() noexcept {
  try {
    if (!can_share_view()) return;
    guard_.hold();
    std::optional<Extent> copy;
    if (extent_->seen_by_child() || !os::matches_its_file(span_)) copy.emplace(copy_of_view());
    memory_.views.remove(span_);
    map_view(copy ? *copy : *extent_, os::Sharing::kShared, guard_.open_access());
    if (copy) extent_.emplace(std::move(*copy));
    guard_.mark_open();
  } catch (const std::exception&) {
    guard_.open();
  }
  list_view();
}

Extent PageBlock::copy_of_view() const {
  Extent copy = extent_->file()->reserve(span_.size);
  for (Bytes done = 0; done < span_.size; done += os::kHugePage) {
    const os::Span chunk = span_.part(done, std::min(os::kHugePage, span_.size - done));
    copy.write(chunk, done);
    os::drop_pages(chunk, os::Sharing::kPrivate);
  }
  return copy;
}

}  // namespace ebbtide
