#pragma once

#include <map>
#include <mutex>
#include <set>

#include "disk/spill_file.h"
#include "os/guard.h"

namespace ebbtide {

// The address ranges that map a spill extent. Pages that code touches there count as resident,
// and this is the way to shed them. It has its own lock, so that it works while the engine waits
// for a transfer.
class SpillViews {
 public:
  // The extent and the guard must outlive the entry, and `remove` must come before other pages go
  // to `span`.
  void add(os::Span span, const Extent& extent, os::Sharing sharing, const Guard& guard) {
    const std::lock_guard lock(mutex_);
    views_.insert_or_assign(span.data, View{&guard, &extent, sharing});
  }

  // For a private mapping of a file of the program's.
  void add(os::Span span, const Guard& guard) {
    const std::lock_guard lock(mutex_);
    views_.insert_or_assign(span.data, View{&guard, nullptr, os::Sharing::kPrivate});
  }

  void remove(os::Span span) {
    const std::lock_guard lock(mutex_);
    views_.erase(span.data);
  }

  bool maps_spill_file(std::byte* start) {
    const std::lock_guard lock(mutex_);
    const auto entry = views_.find(start);
    return entry != views_.end() && entry->second.extent != nullptr;
  }

  void drop_pages() {
    const std::lock_guard lock(mutex_);
    for (const auto& [address, view] : views_) view.guard->drop_pages(view.sharing);
  }

  void drop_pages(os::Span span) {
    const std::lock_guard lock(mutex_);
    const auto entry = views_.find(span.data);
    if (entry != views_.end()) entry->second.guard->drop_pages(entry->second.sharing);
  }

  // Containers count the page cache too. This may wait for the disk, and so must not keep
  // `drop_pages` waiting.
  void drop_cache() {
    std::set<std::shared_ptr<SpillFile>> files;
    {
      const std::lock_guard lock(mutex_);
      for (const auto& [address, view] : views_) {
        if (view.extent != nullptr) files.insert(view.extent->file());
      }
    }
    for (const auto& file : files) file->drop_cache();
  }

  // The engine's own loads of mapped files look like stray reads, so it announces them.
  void note_own_mapping() { own_mapping_ = true; }
  bool take_own_mapping() { return own_mapping_.exchange(false); }

  std::mutex& mutex_for_fork() { return mutex_; }

 private:
  struct View {
    const Guard* guard;
    const Extent* extent;
    os::Sharing sharing;
  };

  std::atomic<bool> own_mapping_ = false;
  std::mutex mutex_;
  std::map<std::byte*, View> views_;
};

}  // namespace ebbtide
