#include "disk/spill_file.h"

#include <algorithm>
#include <cerrno>
#include <stdexcept>

#include "base/abandoning.h"
#include "base/errors.h"
#include "os/frames.h"

namespace ebbtide {
namespace {

Bytes stride() { return largest_folio(os::page_size()); }

// Bounds the page cache that buffered I/O fills.
constexpr Bytes kBufferedChunk = 8 * kMiB;
// Bounds the time until a transfer can be abandoned.
constexpr Bytes kDirectChunk = 64 * kMiB;

SpillError spill_error(const char* action, const std::string& folder, int code) {
  const bool full = code == ENOSPC || code == EDQUOT || code == EFBIG;
  const char* advice = full             ? "Free some space there, raise the budget, or choose"
                       : code == ENOMEM ? "Raise vm.max_map_count or `ulimit -v`, or choose"
                                        : "Check that folder's disk, or choose";
  return {std::string("ebbtide: cannot ") + action + " the spill file in " + folder + ": " +
              std::generic_category().message(code) + (full ? " (it is full). " : ". ") + advice +
              " another folder with --spill-dir or spill_dir=.",
          code};
}

os::File create(const std::string& folder) {
  try {
    return os::File::create_unnamed(folder);
  } catch (const std::system_error& cause) {
    throw spill_error("create", folder, cause.code().value());
  }
}

}  // namespace

Extent::~Extent() {
  if (file_) file_->release(offset_);
}

Bytes Extent::group() const { return offset_ / stride(); }

bool Extent::follows(const Extent& other) const {
  return file_ == other.file_ && group() == other.group() && offset_ == other.offset_ + other.size_;
}

void Extent::write(os::Span from, Bytes at) const {
  file_->write(os::Spans(&from, 1), offset_ + at);
}

void Extent::read(os::Spans to) const { file_->read(to, offset_); }

void Extent::map(os::Span at, os::Sharing sharing, os::Access access) const try {
  file_->file_.map(at, offset_, sharing, access);
} catch (const std::system_error& cause) {
  file_->fail("map", cause);
}

const os::File& Extent::os_file() const { return file_->file_; }

bool Extent::seen_by_child() const noexcept {
  const std::lock_guard lock(file_->mutex_);
  if (file_->inherited_) return true;
  bool& seen = file_->live_.find(offset_)->second.seen_by_child;
  return seen = seen && file_->held_by_child(offset_, size_);
}

SpillFile::SpillFile(std::string folder, const DiskCaps& caps, FreedSpace freed_space)
    : folder_(std::move(folder)),
      file_(create(folder_)),
      direct_(probe_direct()),
      space_(caps.space),
      freed_space_(freed_space),
      throttle_(caps.bandwidth) {}

Bytes SpillFile::chunk() const {
  return std::min(throttle_.chunk(), direct_ ? kDirectChunk : kBufferedChunk);
}

// Under a cap on bandwidth, a larger group would be split, and only keep its first member waiting.
Bytes SpillFile::largest_group() const { return std::min(chunk(), os::kHugePage); }

void SpillFile::write(os::Spans from, Bytes offset) try {
  for (Bytes done = 0, all = os::total_size(from); done < all; done += chunk()) {
    const Bytes size = std::min(chunk(), all - done);
    if (done > 0) stop_if_abandoned();
    throttle_.admit(size);
    const BusyClock::Running busy(io_clock_);
    ++writes_;
    file_.write(os::slice(from, done, size), offset + done);
    if (direct_) continue;
    file_.flush(offset + done, size);
    file_.drop_cache(offset + done, size);
  }
} catch (const std::system_error& cause) {
  fail("write to", cause);
}

void SpillFile::read(os::Spans to, Bytes offset) try {
  const Bytes all = os::total_size(to);
  file_.flush(offset, all);
  for (Bytes done = 0; done < all; done += chunk()) {
    const Bytes size = std::min(chunk(), all - done);
    if (done > 0) stop_if_abandoned();
    throttle_.admit(size);
    const BusyClock::Running busy(io_clock_);
    ++reads_;
    file_.read(os::slice(to, done, size), offset + done);
    file_.drop_cache(offset + done, size);
  }
} catch (const std::system_error& cause) {
  fail("read from", cause);
}

// Some file systems accept the flag and then refuse the I/O.
bool SpillFile::probe_direct() const {
  const Frames page = Frames::fresh(os::page_size());
  bool direct = os::features().direct_io && file_.try_set_direct(true);
  while (true) {
    try {
      file_.write(page.span(), 0);
      file_.read(page.span(), 0);
      file_.clear();
      return direct;
    } catch (const std::system_error& cause) {
      if (!direct || cause.code().value() != EINVAL) fail("write to", cause);
      direct = false;
      file_.try_set_direct(false);
    }
  }
}

void SpillFile::fail(const char* action, const std::system_error& cause) const {
  throw spill_error(action, folder_, cause.code().value());
}

Extent SpillFile::reserve(Bytes size, Use use) {
  const std::lock_guard lock(mutex_);
  return add_extent(claim(size, use), size);
}

std::vector<Extent> SpillFile::store(os::Spans spans) {
  const Bytes size = os::total_size(spans);
  if (size > largest_group()) throw std::logic_error("ebbtide: a group is too large for one copy");
  std::vector<Extent> extents;
  if (spans.empty()) return extents;
  extents.reserve(spans.size());
  {
    const std::lock_guard lock(mutex_);
    Bytes offset = claim(size, Use::kWrittenFirst);
    for (const os::Span span : spans) {
      extents.push_back(add_extent(offset, span.size));
      offset += span.size;
    }
  }
  write(spans, extents.front().offset());
  return extents;
}

Bytes SpillFile::claim(Bytes size, Use use) {
  if (in_use_ + left_in_use_ + size > space_) {
    throw SpillError("ebbtide: the spill file in " + folder_ + " has reached its disk budget of " +
                         format_size(space_) + ". Raise disk_budget or the budget.",
                     EDQUOT);
  }
  const Bytes offset = find_space(round_up(size, stride()));
  try {
    if (!back(offset, size) && use == Use::kMappedFirst) {
      throw std::system_error(EOPNOTSUPP, std::generic_category());
    }
  } catch (const std::system_error& cause) {
    free_.add(offset, round_up(size, stride()));
    fail("grow", cause);
  }
  return offset;
}

Extent SpillFile::add_extent(Bytes offset, Bytes size) {
  live_[offset] = {.size = size};
  in_use_ += size;
  return {shared_from_this(), offset, size};
}

Bytes SpillFile::find_space(Bytes size) {
  if (!free_.first_fit(size)) reclaim_from_children();
  if (!free_.first_fit(size)) free_.add(std::exchange(end_, end_ + size), size);
  const Bytes offset = *free_.first_fit(size);
  free_.remove(offset, size);
  return offset;
}

// False if the file system cannot reserve space.
bool SpillFile::back(Bytes offset, Bytes size) {
  // fallocate waits for direct I/O in flight, so it is called only for new ground.
  const Bytes missing = size - backed_.overlap(offset, size);
  if (missing == 0) return true;
  if (backed_.total() + missing > space_) give_back_unused();
  while (true) {
    try {
      if (!file_.allocate(offset, size)) return false;
      backed_.add(offset, size);
      return true;
    } catch (const std::system_error& cause) {
      const int code = cause.code().value();
      if ((code != ENOSPC && code != EDQUOT) || give_back_unused() == 0) throw;
    }
  }
}

// For an extent that is in neither table any more.
void SpillFile::free_if_last(Bytes offset, Bytes size) {
  const Bytes start = round_down(offset, stride());
  const auto occupies = [&](const auto& extents) {
    const auto next = extents.lower_bound(start);
    return next != extents.end() && next->first < start + stride();
  };
  if (occupies(live_) || occupies(left_to_children_)) return;
  const Bytes length = round_up(size, stride());
  free_.add(start, length);
  if (freed_space_ == FreedSpace::kReturned && !inherited_ && backed_.remove(start, length) > 0) {
    file_.punch(start, length);
  }
}

bool SpillFile::held_by_child(Bytes offset, Bytes size) const noexcept {
  return !children_tracked_ || (lock_file_ && lock_file_->locked_by_another(offset, size));
}

void SpillFile::reclaim_from_children() {
  for (auto next = left_to_children_.begin(); next != left_to_children_.end();) {
    const auto [offset, size] = *next++;
    if (held_by_child(offset, size)) continue;
    left_to_children_.erase(offset);
    left_in_use_ -= size;
    free_if_last(offset, size);
  }
}

// Strides stay backed for their next extent, which may be smaller, and a group's members die one by
// one. So the file outgrows its use. Returns the bytes given back.
Bytes SpillFile::give_back_unused() {
  std::map<Bytes, Bytes> needed = left_to_children_;
  for (const auto& [offset, range] : live_) needed[offset] = range.size;
  needed[end_] = 0;
  const Bytes before = backed_.total();
  Bytes gap = 0;
  for (const auto& [offset, size] : needed) {
    if (backed_.remove(gap, offset - gap) > 0) file_.punch(gap, offset - gap);
    gap = offset + size;
  }
  return before - backed_.total();
}

void SpillFile::release(Bytes offset) noexcept {
  const std::lock_guard lock(mutex_);
  const Range range = live_.extract(offset).mapped();
  in_use_ -= range.size;
  if (range.seen_by_child) {
    left_to_children_[offset] = range.size;
    left_in_use_ += range.size;
  } else {
    free_if_last(offset, range.size);
  }
}

Bytes SpillFile::in_use() const {
  const std::lock_guard lock(mutex_);
  return in_use_;
}

Bytes SpillFile::taken() {
  const std::lock_guard lock(mutex_);
  if (in_use_ + left_in_use_ > space_ / 2) reclaim_from_children();
  return in_use_ + left_in_use_;
}

void SpillFile::shrink() {
  const std::lock_guard lock(mutex_);
  if (inherited_ || end_ == 0) return;
  reclaim_from_children();
  if (!live_.empty() || !left_to_children_.empty()) return;
  file_.clear();
  free_ = {};
  backed_ = {};
  end_ = 0;
}

void SpillFile::before_fork() noexcept {
  mutex_.lock();
  if (live_.empty() || inherited_) return;  // an inherited lock passes on by itself
  for (auto& [offset, range] : live_) range.seen_by_child = true;
  has_children_ = true;
  try {
    lock_for_child();
    // On a system that drops the locks with the descriptor, every child would look dead.
    if (!held_by_child(live_.begin()->first, stride())) children_tracked_ = false;
  } catch (const std::system_error&) {
    children_tracked_ = false;
  }
}

bool SpillFile::take_end_of_fork() {
  const std::lock_guard lock(mutex_);
  return has_children_ && !held_by_child(0, end_) && std::exchange(has_children_, false);
}

void SpillFile::lock_for_child() {
  if (!lock_file_) lock_file_.emplace(os::File::create_in_memory());
  const os::File description = lock_file_->reopen();
  for (const auto& [offset, range] : live_) {
    description.lock_shared(round_down(offset, stride()), round_up(range.size, stride()));
  }
  // A mapping keeps the description, and so its locks, even in a child that closes every file.
  child_lock_ = os::reserve(os::page_size());
  description.map(child_lock_, 0, os::Sharing::kPrivate, os::Access::kNone);
}

void SpillFile::after_fork(bool in_child) noexcept {
  if (in_child) inherited_ = true;
  if (!in_child) os::unmap(child_lock_);
  child_lock_ = {};
  mutex_.unlock();
}

}  // namespace ebbtide
