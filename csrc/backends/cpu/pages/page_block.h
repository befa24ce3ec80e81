#pragma once

#include <exception>
#include <memory>
#include <optional>
#include <span>

#include "backends/cpu/pages/mapped_files.h"
#include "backends/cpu/pages/page_arena.h"
#include "backends/cpu/pages/spill_views.h"
#include "engine/storage.h"
#include "os/guard.h"

namespace ebbtide {

// What all blocks of a process share. It must outlive them.
struct Memory {
  PageArena arena;
  SpillViews views;
  MappedFiles files{views};
};

// One storage's bytes, at an address that never changes and is always valid: it is backed by
// resident frames or by a mapping of the spill file, or it is dropped, and whoever touches it waits
// for a `refill`. Any thread may use the bytes at any time.
class PageBlock final : public Block {
 public:
  static std::unique_ptr<PageBlock> allocate(Memory& memory, Bytes size);
  static std::unique_ptr<PageBlock> allocate_swapped_out(Memory& memory, Bytes size,
                                                         SpillFile& file);
  static std::unique_ptr<PageBlock> allocate_dropped(Memory& memory, Bytes size);
  // Takes over the whole pages of another allocator's memory in place, until the block dies.
  static std::unique_ptr<PageBlock> adopt(Memory& memory, os::Span foreign);
  // Likewise for a part of a private mapping of a file. Until it is stored to, that file serves as
  // its copy on disk.
  static std::unique_ptr<PageBlock> adopt_mapped(Memory& memory, os::Span foreign);
  ~PageBlock();

  os::Span span() const { return span_; }
  Bytes size() const { return span_.size; }
  const SpillFile* file() const { return extent_ ? extent_->file().get() : nullptr; }
  bool exposed() const override { return exposed_; }
  bool adopted() const { return adopted_; }
  bool mapped() const { return mapped_; }
  bool in_its_file() const { return in_file_; }

  // These return the bytes that they carried to or from the spill file.
  Bytes swap_out(SpillFile& file);
  Bytes swap_in();

  // The two halves of each, for grouped transfers. The first holds the guard, and the second must
  // follow. That does the copy, unless a group has done it in between.
  struct Arrival {
    Frames frames;
    bool was_armed = false;
    bool in_file = true;  // false if a private view holds stores that the file lacks
    bool filled = false;
  };
  void begin_swap_out();
  Bytes finish_swap_out(SpillFile& file);
  Arrival begin_swap_in();
  void finish_swap_in(Arrival arrival);
  // Its copy on disk, if it has one.
  std::optional<Extent>& extent() { return extent_; }

  // Of a resident block that is not exposed: frees the bytes and keeps the address.
  void drop();
  // Of a dropped block: takes the pages of a resident one of its size, which must then die.
  void refill(PageBlock& from);
  void demand() noexcept { guard_.demand(); }
  bool demanded() const { return guard_.demanded(); }
  void mark_lost() noexcept { guard_.mark_lost(); }
  bool has_clean_copy() const override { return resident_ && extent_ && guard_.armed(); }

  // Until `unwatch`, a store waits for the FaultServer. No transfer may be in flight.
  void watch();
  void unwatch() noexcept;
  bool watched() const { return guard_.watched(); }
  bool store_waits() const { return guard_.store_waits(); }

  // Of a swapped block: see Guard::open_window. It does nothing to a private or a watched view.
  void open_window(int threads, std::int64_t most_moves) noexcept;
  void close_window() noexcept { guard_.close_window(); }

  // Makes the untouched pages of adopted memory resident, so that the accounts expect them.
  void populate();
  void prepare_read() noexcept;
  // Lifts the protection that watches a clean copy, which saves the writer a fault.
  void prepare_write() noexcept;
  // From now on a system call may be given the address at any time. So it is protected only while
  // it moves, and never left unreadable; the price is a write at every eviction.
  void expose() noexcept override;
  // Makes later stores by either process invisible to the other.
  void prepare_fork(bool must_stay_writable) noexcept;
  // Of a swapped block. Stores to a private view stay in RAM.
  bool view_is_private() const {
    return sharing_ == os::Sharing::kPrivate || guard_.turned_private();
  }
  // Whether `share_view` has anything to do.
  bool can_share_view() const;
  // Makes a private view shared again. If it was stored to, it is first written to a new extent.
  // It is write-protected meanwhile, and stays private if any of that fails.
  void share_view() noexcept;
  // Before the death of an adopted block: false if its memory cannot be given back.
  [[nodiscard]] bool restore_foreign() noexcept;
  // Instead, for a mapped one, whose bytes the rest of the mapping's users may still read. Returns
  // the extent that holds them, if one does. That must live as long as the span stays mapped. With
  // a `file`, changed pages go there, since nothing could evict them later.
  std::optional<Extent> leave_mapping(SpillFile* file) noexcept;

 private:
  PageBlock(Memory& memory, os::Span span) : memory_(memory), span_(span), guard_(span) {}
  static std::unique_ptr<PageBlock> over(Memory& memory, os::Span foreign);
  bool try_leave_for_its_file();
  void load_from_its_file();
  void fault_in(Bytes absent);
  Bytes accounted() const { return resident_ ? span_.size - untouched_ : 0; }
  void replace_frames_with_view();
  // `cover` maps something else over the span, which must be inaccessible if `recycle` is set.
  template <typename Cover>
  void give_up_frames(bool recycle, Cover cover);
  // These two need the guard held.
  void map_view(const Extent& extent, os::Sharing sharing, os::Access access);
  Extent copy_of_view() const;
  void list_view() { memory_.views.add(span_, *extent_, sharing_, guard_); }
  void replace_view_with(Frames frames);
  void copy_view_to(os::Span target) const;

  Memory& memory_;
  const os::Span span_;
  Guard guard_;
  Frames frames_;  // empty while swapped out, and for adopted pages
  std::optional<Extent> extent_;
  os::Sharing sharing_ = os::Sharing::kShared;  // of the view
  Bytes untouched_ = 0;                         // of adopted pages: not in the arena's accounts
  bool resident_ = true;
  bool exposed_ = false;
  bool adopted_ = false;
  bool mapped_ = false;
  bool in_file_ = false;  // the span is still that mapping
  bool dropped_ = false;
  bool donated_ = false;
};

}  // namespace ebbtide
