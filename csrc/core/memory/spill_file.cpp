#include "memory/spill_file.h"

#include <algorithm>
#include <cerrno>

#include "base/errors.h"
#include "memory/frames.h"

namespace ebbtide {
namespace {

// Extents start on multiples of the page cache's largest folio. A folio that spanned two extents,
// dirtied through the mapping of one, would be written back over a direct write to the other.
constexpr Bytes kStride = os::kHugePage;

// Bounds the page cache that buffered I/O fills.
constexpr Bytes kBufferedChunk = 8 * kMiB;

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

void Extent::write(os::Span from) const try {
  const Bytes chunk = file_->chunk();
  for (Bytes done = 0; done < from.size; done += chunk) {
    const Bytes size = std::min(chunk, from.size - done);
    file_->throttle_.admit(size);
    const BusyClock::Running busy(file_->io_clock_);
    file_->file_.write(from.part(done, size), offset_ + done);
    if (file_->direct_) continue;
    file_->file_.flush(offset_ + done, size);
    file_->file_.drop_cache(offset_ + done, size);
  }
} catch (const std::system_error& cause) {
  file_->fail("write to", cause);
}

void Extent::read(os::Span to) const try {
  file_->file_.flush(offset_, size_);
  const Bytes chunk = file_->chunk();
  for (Bytes done = 0; done < to.size; done += chunk) {
    const Bytes size = std::min(chunk, to.size - done);
    file_->throttle_.admit(size);
    const BusyClock::Running busy(file_->io_clock_);
    file_->file_.read(to.part(done, size), offset_ + done);
    file_->file_.drop_cache(offset_ + done, size);
  }
} catch (const std::system_error& cause) {
  file_->fail("read from", cause);
}

void Extent::map(os::Span at, os::Sharing sharing, os::Access access) const try {
  file_->file_.map(at, offset_, sharing, access);
} catch (const std::system_error& cause) {
  file_->fail("map", cause);
}

bool Extent::seen_by_child() const noexcept {
  const std::lock_guard lock(file_->mutex_);
  return file_->inherited_ || !file_->children_tracked_ ||
         file_->file_.locked_by_another(offset_, size_);
}

SpillFile::SpillFile(std::string folder, const DiskCaps& caps)
    : folder_(std::move(folder)),
      file_(create(folder_)),
      direct_(probe_direct()),
      space_(caps.space),
      throttle_(caps.bandwidth) {}

Bytes SpillFile::chunk() const {
  return std::min(throttle_.chunk(), direct_ ? kUnlimited : kBufferedChunk);
}

// Some file systems accept the flag and then refuse the I/O.
bool SpillFile::probe_direct() const {
  Frames page(os::page_size());
  page.append_fresh(os::page_size());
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
  if (in_use_ + left_in_use_ + size > space_) {
    throw SpillError("ebbtide: the spill file in " + folder_ + " has reached its disk budget of " +
                         format_size(space_) + ". Raise disk_budget or the budget.",
                     EDQUOT);
  }
  const Bytes offset = find_space(round_up(size, kStride));
  const auto backed = [&](Bytes done) -> Bytes& { return backed_[(offset + done) / kStride]; };
  const auto wanted = [&](Bytes done) { return std::min(kStride, size - done); };
  try {
    // fallocate waits for direct I/O in flight, so it is called only for new ground.
    Bytes done = 0;
    while (done < size && backed(done) >= wanted(done)) done += kStride;
    if (done < size && all_backed_ + size - done > space_) {
      give_back_unused();
      done = 0;
    }
    if (done < size && file_.allocate(offset + done, size - done)) {
      for (; done < size; done += kStride) {
        all_backed_ += std::max<Bytes>(wanted(done) - backed(done), 0);
        backed(done) = std::max(backed(done), wanted(done));
      }
    }
    if (done < size && use == Use::kMappedFirst) {
      throw std::system_error(EOPNOTSUPP, std::generic_category());
    }
  } catch (const std::system_error& cause) {
    add_free(offset, round_up(size, kStride));
    fail("grow", cause);
  }
  live_[offset] = {.size = size};
  in_use_ += size;
  return {shared_from_this(), offset, size};
}

Bytes SpillFile::find_space(Bytes size) {
  const auto first_fit = [&] {
    return std::ranges::find_if(free_, [&](const auto& range) { return range.second >= size; });
  };
  auto range = first_fit();
  if (range == free_.end()) {
    reclaim_from_children();
    range = first_fit();
  }
  if (range == free_.end()) {
    add_free(std::ssize(backed_) * kStride, size);
    backed_.resize(backed_.size() + size / kStride);
    range = std::prev(free_.end());
  }
  const auto [offset, available] = *range;
  free_.erase(range);
  if (available > size) free_[offset + size] = available - size;
  return offset;
}

void SpillFile::add_free(Bytes offset, Bytes size) {
  if (const auto after = free_.find(offset + size); after != free_.end()) {
    size += after->second;
    free_.erase(after);
  }
  const auto next = free_.lower_bound(offset);
  if (next != free_.begin() && std::prev(next)->first + std::prev(next)->second == offset) {
    std::prev(next)->second += size;
  } else {
    free_[offset] = size;
  }
}

void SpillFile::reclaim_from_children() {
  if (!children_tracked_) return;
  std::erase_if(left_to_children_, [&](const auto& range) {
    if (file_.locked_by_another(range.first, range.second)) return false;
    add_free(range.first, round_up(range.second, kStride));
    left_in_use_ -= range.second;
    return true;
  });
}

// Strides stay backed for their next extent, which may be smaller, so the file outgrows its use.
void SpillFile::give_back_unused() {
  std::vector<Bytes> needed(backed_.size());
  const auto need = [&](Bytes offset, Bytes size) {
    for (Bytes done = 0; done < size; done += kStride) {
      needed[(offset + done) / kStride] = std::min(kStride, size - done);
    }
  };
  for (const auto& [offset, range] : live_) need(offset, range.size);
  for (const auto& [offset, size] : left_to_children_) need(offset, size);
  for (Bytes i = 0; i < std::ssize(backed_); ++i) {
    if (backed_[i] <= needed[i]) continue;
    file_.punch(i * kStride + needed[i], kStride - needed[i]);
    all_backed_ -= std::exchange(backed_[i], needed[i]) - needed[i];
  }
}

void SpillFile::release(Bytes offset) noexcept {
  const std::lock_guard lock(mutex_);
  const Range range = live_.extract(offset).mapped();
  in_use_ -= range.size;
  if (range.seen_by_child) {
    left_to_children_[offset] = range.size;
    left_in_use_ += range.size;
  } else {
    add_free(offset, round_up(range.size, kStride));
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
  if (inherited_ || backed_.empty()) return;
  reclaim_from_children();
  if (!live_.empty() || !left_to_children_.empty()) return;
  file_.clear();
  free_.clear();
  backed_.clear();
  all_backed_ = 0;
}

void SpillFile::before_fork() noexcept {
  mutex_.lock();
  if (live_.empty() || inherited_) return;  // an inherited lock passes on by itself
  for (auto& [offset, range] : live_) range.seen_by_child = true;
  try {
    const os::File description = file_.reopen();
    for (const auto& [offset, range] : live_) {
      description.lock_shared(offset, round_up(range.size, kStride));
    }
    // A mapping keeps the description, and so its locks, even in a child that closes every file.
    child_lock_ = os::reserve(os::page_size());
    description.map(child_lock_, 0, os::Sharing::kPrivate, os::Access::kNone);
  } catch (const std::system_error&) {
    children_tracked_ = false;
  }
}

void SpillFile::after_fork(bool in_child) noexcept {
  if (in_child) inherited_ = true;
  if (!in_child) os::unmap(child_lock_);
  child_lock_ = {};
  mutex_.unlock();
}

}  // namespace ebbtide
