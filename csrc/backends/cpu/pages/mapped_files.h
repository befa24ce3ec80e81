#pragma once

#include <atomic>
#include <deque>
#include <map>
#include <mutex>

#include "backends/cpu/pages/data_mappings.h"
#include "os/process_memory.h"

namespace ebbtide {

// Gives back the clean pages of files that the program has mapped itself, such as a data set or an
// embedding table. They fault in again when they are next read. A page that was stored to in a
// private mapping stays. Thread-safe; its lock comes after the engine's and before the views'.
class MappedFiles {
 public:
  explicit MappedFiles(SpillViews& views) : mappings_(views) {}

  // For a block that counts these pages as its own. They stay until it disclaims them.
  void claim(os::Span pages);
  void disclaim(os::Span pages) noexcept;
  // That many more of them are resident.
  void count_claimed(os::Span pages, Bytes more) noexcept;
  // The resident pages of files that no block counts: code, data and views of the spill file.
  Bytes unclaimed(const MemoryUse& use) const { return use.file_backed - claimed_bytes_; }

  // kWhole: room was made for the pages, and they stay. kRead: they may go, and since an operator
  // is reading them, no system call can be storing to them.
  enum class Use { kWhole, kRead };
  void begin_use(const void* user, os::Span pages, Use use);
  void end_use(const void* user, os::Span pages) noexcept;
  // Ends them all. With a `process`, what was only read is relieved first, while that is cheap.
  void end_uses(const void* user, const ProcessMemory* process) noexcept;
  // Whether the span lies in a mapping of a data file.
  bool holds(os::Span span);

  // The budget that `relieve` defends, or kUnlimited.
  void set_budget(Bytes budget) noexcept { budget_ = budget; }
  // Releases the pages if they have grown and the process is near its budget. It is cheap
  // otherwise. Returns whether there were any.
  bool relieve(const ProcessMemory& process, const MemoryUse& use);
  // Releases them now, and waits for the gate if it must.
  void release(const ProcessMemory& process);
  // Whether data pages were released in the last seconds, and so are likely to grow again.
  bool in_use() const;

  struct Resident {
    Bytes total = 0;
    std::map<std::string, Bytes> by_file;
  };
  // The unclaimed resident bytes of the data files and of the `others`, each page counted once.
  Resident count_resident(const MemoryUse& use, os::Spans others);

  std::mutex& mutex_for_fork() { return mutex_; }

 private:
  struct Claim {
    os::Span pages;
    Bytes resident = 0;
  };

  struct UsedPages {
    const void* user;
    os::Span pages;
    Use use;
  };

  bool release_all(const ProcessMemory& process);
  bool worth_a_gate();
  void catch_up();
  void release_each();
  void release_part(DataMappings::Entry& mapping, os::Span part, os::PageMap& pages);
  void discard_part(DataMappings::Entry& mapping, os::Span part, os::PageMap& pages);
  std::vector<os::Span> unclaimed_parts(os::Span span, bool without_whole_uses) const;

  std::mutex mutex_;
  DataMappings mappings_;
  std::map<std::byte*, Claim> claims_;
  std::vector<UsedPages> uses_;
  std::deque<const std::byte*> known_anonymous_;  // the last that `holds` looked for in vain
  std::atomic<bool> has_uses_ = false;
  std::atomic<Bytes> claimed_bytes_ = 0;
  std::atomic<Bytes> budget_ = kUnlimited;
  std::atomic<Bytes> least_unclaimed_ = 0;  // since the last release
  std::atomic<Seconds> rests_until_ = 0;
  std::atomic<Seconds> gained_at_ = -std::numeric_limits<Seconds>::infinity();
  Bytes unclaimed_when_counted_ = 0;
  bool gate_held_ = false;  // in the last release
};

}  // namespace ebbtide
