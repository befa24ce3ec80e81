// A swapped block's mapping of its extent: shared as a rule, and private while a forked child reads
// the same extent or the disk has no room for stores.
#include <algorithm>

#include "backends/cpu/pages/page_block.h"

namespace ebbtide {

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
  const os::Access access = writable ? os::Access::kReadWrite : os::Access::kRead;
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
    map_view(copy ? *copy : *extent_, os::Sharing::kShared, os::Access::kReadWrite);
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
