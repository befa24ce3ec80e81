// The files that this process has mapped, and their pages.
#pragma once

#include <cstdint>
#include <map>

#include "os/os.h"

namespace ebbtide::os {

struct FileMapping {
  Span span;
  std::string path;  // with " (deleted)" after it, if it is
  std::uint64_t inode = 0;
  Bytes offset = 0;
  bool shared = false;
  bool writable = false;
  bool executable = false;
};

// The readable ones, by address. It takes about 2 us for each mapping of any kind.
std::vector<FileMapping> file_mappings();
// Whether exactly those addresses still map that file. True if the kernel will not say. It
// allocates nothing.
bool still_exists(const FileMapping& mapping) noexcept;
// Each mapping's anonymous bytes, in RAM or in swap, by its start. It takes 10 ms and more.
std::map<std::byte*, Bytes> stored_bytes_by_mapping();

// Has the kernel reclaim the pages, from the page cache too. It never loses contents, whatever is
// mapped there. It skips a file that the user may not write, and pages that another process maps.
void page_out(Span span) noexcept;
// Unmaps the pages. Stores to a private mapping are lost.
void discard(Span span) noexcept;

// What is behind each page, read a window at a time. Once made, it allocates nothing.
class PageMap {
 public:
  enum class Page {
    kAbsent,
    kOfFile,    // resident, and the page cache's own
    kOwn,       // resident and anonymous, as after a store to a private mapping
    kElsewhere  // in swap, or on its way somewhere
  };

  PageMap();
  PageMap(const PageMap&) = delete;
  PageMap& operator=(const PageMap&) = delete;
  ~PageMap();

  Bytes window() const { return std::ssize(entries_) * page_size(); }
  // At most a window. False if the kernel will not say.
  [[nodiscard]] bool try_read(Span span) noexcept;
  // By its offset in the span that was read last.
  Page at(Bytes offset) const noexcept;
  // The bytes of a span of any size that are in that state. Empty if the kernel will not say.
  std::optional<Bytes> count(Span span, std::initializer_list<Page> states) noexcept;

 private:
  std::vector<std::uint64_t> entries_;
  int fd_;
};

std::optional<Bytes> address_limit();  // RLIMIT_AS

}  // namespace ebbtide::os
