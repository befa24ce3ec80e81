// This process's mappings, as the kernel and the loader know them.
#include <link.h>
#include <sys/mman.h>

#include <algorithm>
#include <fstream>
#include <limits>
#include <system_error>

#include "memory/os.h"

namespace ebbtide::os {
namespace {

// Bits of an entry of /proc/self/pagemap.
constexpr std::uint64_t kPresent = std::uint64_t{1} << 63U;
constexpr std::uint64_t kInSwap = std::uint64_t{1} << 62U;
constexpr std::uint64_t kOfFile = std::uint64_t{1} << 61U;

std::vector<std::uint64_t> page_entries(Span span) {
  const File pagemap = File::open_for_reading("/proc/self/pagemap");
  constexpr Bytes kEntry = sizeof(std::uint64_t);
  std::vector<std::uint64_t> pages(span.size / page_size());
  pagemap.read({reinterpret_cast<std::byte*>(pages.data()), std::ssize(pages) * kEntry},
               address_of(span.data) / page_size() * kEntry);
  return pages;
}

// The loader calls this with its lock held, so the library cannot be unloaded meanwhile.
int release_code_of(dl_phdr_info* library, std::size_t /*size*/, void* /*data*/) noexcept try {
  for (const auto& segment : std::span(library->dlpi_phdr, library->dlpi_phnum)) {
    if (segment.p_type != PT_LOAD || (segment.p_flags & PF_W) != 0) continue;
    const auto start = static_cast<Bytes>(library->dlpi_addr + segment.p_vaddr);
    const Bytes from = round_up(start, page_size());
    const Bytes to = round_down(start + static_cast<Bytes>(segment.p_filesz), page_size());
    // NOLINTNEXTLINE(performance-no-int-to-ptr)
    const Span pages{reinterpret_cast<std::byte*>(from), to - from};
    // A page that a relocation or a debugger has patched would lose the patch.
    if (pages.size >= kMiB && matches_its_file(pages)) {
      madvise(pages.data, pages.size, MADV_DONTNEED);
    }
  }
  return 0;
} catch (const std::bad_alloc&) {
  return 1;
}

}  // namespace

void release_code() noexcept { dl_iterate_phdr(&release_code_of, nullptr); }

// mincore would also count a file's cached pages that are not mapped here.
Bytes absent_bytes(Span span) try {
  const auto absent = [](std::uint64_t page) { return (page & kPresent) == 0; };
  return std::ranges::count_if(page_entries(span), absent) * page_size();
} catch (const std::system_error&) {
  return 0;
}

bool matches_its_file(Span span) try {
  return std::ranges::all_of(page_entries(span), [](std::uint64_t page) {
    return (page & (kPresent | kInSwap)) == 0 || (page & kOfFile) != 0;
  });
} catch (const std::system_error&) {
  return false;
}

bool maps_file_privately(Span span) {
  std::ifstream maps("/proc/self/maps");
  Bytes from = 0;
  Bytes to = 0;
  char dash = 0;
  std::string access;
  std::string offset;
  std::string device;
  std::string inode;
  while (maps >> std::hex >> from >> dash >> to >> access >> offset >> device >> inode) {
    if (to > address_of(span.data)) {
      return from <= address_of(span.data) && address_of(span.end()) <= to && access == "rw-p" &&
             inode != "0";
    }
    maps.ignore(std::numeric_limits<std::streamsize>::max(), '\n');
  }
  return false;
}

bool is_mapped(Span span) noexcept { return msync(span.data, 1, MS_ASYNC) == 0; }

}  // namespace ebbtide::os
