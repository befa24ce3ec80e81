#pragma once

#include <algorithm>
#include <atomic>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <system_error>
#include <vector>

#include "base/range_set.h"
#include "disk/busy_clock.h"
#include "disk/throttle.h"
#include "os/os.h"

namespace ebbtide {

class SpillFile;

struct DiskCaps {
  Bytes space = kUnlimited;
  double bandwidth = std::numeric_limits<double>::infinity();  // bytes a second, both ways together
};

// The reads and writes that a file has asked of the system. Each may carry several extents.
struct IoCounts {
  std::int64_t writes = 0;
  std::int64_t reads = 0;
};

// Space in the spill file, returned when the extent dies. Failures are SpillErrors.
class Extent {
 public:
  Extent(Extent&&) noexcept = default;
  Extent& operator=(Extent&&) = delete;
  ~Extent();

  const std::shared_ptr<SpillFile>& file() const { return file_; }
  Bytes offset() const { return offset_; }
  // The same for extents that were stored together.
  Bytes group() const;
  // Whether it was stored together with `other`, and directly after it.
  bool follows(const Extent& other) const;

  // Only for an extent from `reserve`, which must not be mapped meanwhile.
  void write(os::Span from, Bytes at = 0) const;
  // Includes what was written through a shared mapping.
  void read(os::Span to) const { read(os::Spans(&to, 1)); }
  // This extent and those that follow it, a span for each.
  void read(os::Spans to) const;
  void map(os::Span at, os::Sharing sharing, os::Access access) const;
  const os::File& os_file() const;
  // Whether another process may be reading it, since a fork.
  bool seen_by_child() const noexcept;

 private:
  friend class SpillFile;
  Extent(std::shared_ptr<SpillFile> file, Bytes offset, Bytes size)
      : file_(std::move(file)), offset_(offset), size_(size) {}

  std::shared_ptr<SpillFile> file_;
  Bytes offset_;
  Bytes size_;
};

// The most that the page cache keeps in one folio, on a kernel with pages of that size: what one
// page of page-table entries maps, and at most 2,048 pages.
constexpr Bytes largest_folio(Bytes page) { return page * std::min<Bytes>(page / 8, 2048); }

// A sparse file with no name, read and written past the page cache where the file system allows.
// Thread-safe.
//
// It is laid out in strides of the page cache's largest folio. A folio that spanned two extents,
// dirtied through the mapping of one, would be written back over a direct write to the other. So
// extents share a stride only if they were written together, before any was mapped, and nothing
// else is written there until all of them have died.
class SpillFile : public std::enable_shared_from_this<SpillFile> {
 public:
  // What becomes of a dead extent's disk space. Keeping it makes the next extent cheaper.
  enum class FreedSpace { kKept, kReturned };

  explicit SpillFile(std::string folder, const DiskCaps& caps = {},
                     FreedSpace freed_space = FreedSpace::kKept);

  // kWrittenFirst promises a `write` before any `map`. Otherwise the space must be reserved here,
  // because a full disk answers a store to a mapped hole with SIGBUS.
  enum class Use { kWrittenFirst, kMappedFirst };
  Extent reserve(Bytes size, Use use = Use::kWrittenFirst);
  // Writes the spans side by side, with one copy, and returns an extent for each. Together they
  // must not exceed `largest_group`.
  std::vector<Extent> store(os::Spans spans);
  Bytes largest_group() const;

  IoCounts copies() const { return {.writes = writes_, .reads = reads_}; }
  bool direct() const { return direct_; }
  Seconds io_seconds() { return io_clock_.read(); }  // without waits for the bandwidth cap
  Bytes in_use() const;
  // What counts against the cap: also the extents that only a forked child still reads.
  Bytes taken();
  // Gives the disk space back if no extent needs it.
  void shrink();
  void drop_cache() const noexcept { file_.drop_cache(0, 0); }

  // A forked child goes on reading the extents of the moment, so they are not reused while it
  // lives. It inherits a lock on them, which the kernel releases when it exits or execs.
  void before_fork() noexcept;
  void after_fork(bool in_child) noexcept;
  bool inherited() const { return inherited_; }  // from the parent, which alone may write it
  // True once, when the last child that could see any extent has gone.
  bool take_end_of_fork();

 private:
  friend class Extent;
  struct Range {
    Bytes size = 0;
    bool seen_by_child = false;
  };

  bool probe_direct() const;
  Bytes chunk() const;  // of I/O
  void write(os::Spans from, Bytes offset);
  void read(os::Spans to, Bytes offset);
  Bytes claim(Bytes size, Use use);
  Extent add_extent(Bytes offset, Bytes size);
  Bytes find_space(Bytes size);
  bool back(Bytes offset, Bytes size);
  void free_if_last(Bytes offset, Bytes size);
  void lock_for_child();
  bool held_by_child(Bytes offset, Bytes size) const noexcept;
  void reclaim_from_children();
  Bytes give_back_unused();
  void release(Bytes offset) noexcept;
  [[noreturn]] void fail(const char* action, const std::system_error& cause) const;

  const std::string folder_;
  const os::File file_;
  const bool direct_;
  const Bytes space_;
  const FreedSpace freed_space_;
  Throttle throttle_;
  BusyClock io_clock_;
  std::atomic<std::int64_t> writes_ = 0;
  std::atomic<std::int64_t> reads_ = 0;

  mutable std::mutex mutex_;
  std::map<Bytes, Range> live_;
  std::map<Bytes, Bytes> left_to_children_;
  RangeSet free_;    // whole strides, up to `end_`
  RangeSet backed_;  // reserved on disk
  Bytes end_ = 0;
  Bytes in_use_ = 0;
  Bytes left_in_use_ = 0;         // by children
  os::Span child_lock_;           // between before_fork and after_fork
  bool children_tracked_ = true;  // false once a child could not be given its lock
  bool inherited_ = false;
  bool has_children_ = false;
  // Children's locks are on this file, at their extents' offsets. The spill file cannot carry them:
  // on overlayfs a mapping keeps only the underlying file open, and not the one that was locked.
  std::optional<os::File> lock_file_;
};

}  // namespace ebbtide
