#pragma once

#include <limits>
#include <list>
#include <map>
#include <mutex>

#include "backends/cpu/pages/loose_pages.h"
#include "os/frames.h"

namespace ebbtide {

// Recycles resident pages, so that they are faulted in once. A request is served by idle frames
// of its size, with no system call; else by idle pages of any frames, moved together; else by the
// kernel. Thread-safe.
//
// `held` changes together with the resident set, under the lock, so `with_held` sees both agree.
class PageArena {
 public:
  // `size` is a multiple of the page size. The pages are resident, with any contents.
  Frames take(Bytes size);
  void give(Frames frames) noexcept;

  // Idle pages go back to the kernel as needed to hold at most `cap`. Pages in use are the
  // caller's to limit.
  void set_cap(Bytes cap);
  void release_idle();
  // Releases as many idle pages as have not been needed since the last call.
  void release_unneeded();

  // Accounts for pages that enter or leave by another way than `take` and `give`. `change` does
  // the mapping or unmapping.
  template <typename Change>
  void account(Bytes difference, Change change) {
    const std::lock_guard lock(mutex_);
    if (difference > 0) shrink_to(cap_ - difference);
    change();
    in_use_ += difference;
  }

  // Calls `function` with the bytes in use plus those idle.
  template <typename Function>
  auto with_held(Function function) const {
    const std::lock_guard lock(mutex_);
    return function(held());
  }

  Bytes in_use() const;

 private:
  Bytes held() const { return in_use_ + idle_ + huge_.size() + small_.size(); }
  Frames assemble(Bytes size);
  void gather(Bytes huge, Bytes small);
  Frames remove(std::list<Frames>::iterator frames);
  void dismantle(Frames frames);
  void shrink_to(Bytes target);

  mutable std::mutex mutex_;
  Bytes cap_ = 0;
  Bytes in_use_ = 0;
  Bytes most_in_use_ = 0;
  Bytes lately_in_use_ = 0;  // the most since `release_unneeded`
  Bytes idle_ = 0;
  std::list<Frames> by_age_;  // oldest first
  std::multimap<Bytes, std::list<Frames>::iterator> by_size_;
  LoosePages huge_{std::numeric_limits<int>::max()};  // too costly to fault in to be choosy
  LoosePages small_{2};
};

}  // namespace ebbtide
