// This process's mappings, as the kernel and the loader know them.
#include "os/mappings.h"

#include <fcntl.h>
#include <link.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cinttypes>
#include <climits>
#include <cstdio>
#include <fstream>
#include <tuple>

namespace ebbtide::os {
namespace {

// Bits of an entry of /proc/self/pagemap.
constexpr std::uint64_t kPresent = std::uint64_t{1} << 63U;
constexpr std::uint64_t kInSwap = std::uint64_t{1} << 62U;
constexpr std::uint64_t kOfFile = std::uint64_t{1} << 61U;

constexpr std::size_t kPagesInWindow = 4096;

// An empty result for a line of /proc/self/maps that is not of a readable file.
std::optional<FileMapping> parse_mapping(const std::string& line) {
  const std::size_t path = line.find('/');
  if (path == std::string::npos) return std::nullopt;
  std::uintptr_t from = 0;
  std::uintptr_t to = 0;
  std::array<char, 5> access{};
  std::uint64_t offset = 0;
  std::uint64_t inode = 0;
  // NOLINTNEXTLINE(cert-err34-c): the kernel wrote these numbers
  const int fields =
      std::sscanf(line.c_str(), "%" SCNxPTR "-%" SCNxPTR " %4s %" SCNx64 " %*s %" SCNu64, &from,
                  &to, access.data(), &offset, &inode);
  if (fields != 5 || inode == 0 || access[0] != 'r') return std::nullopt;
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  return FileMapping{.span = {reinterpret_cast<std::byte*>(from), static_cast<Bytes>(to - from)},
                     .path = line.substr(path),
                     .inode = inode,
                     .offset = static_cast<Bytes>(offset),
                     .shared = access[3] == 's',
                     .writable = access[1] == 'w',
                     .executable = access[2] == 'x'};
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
    if (pages.size >= kMiB && matches_its_file(pages)) discard(pages);
  }
  return 0;
} catch (const std::bad_alloc&) {
  return 1;
}

}  // namespace

void release_code() noexcept { dl_iterate_phdr(&release_code_of, nullptr); }

// Some sandboxes have no such file.
PageMap::PageMap()
    : entries_(kPagesInWindow), fd_(open("/proc/self/pagemap", O_RDONLY | O_CLOEXEC)) {}

PageMap::~PageMap() {
  if (fd_ >= 0) close(fd_);
}

bool PageMap::try_read(Span span) noexcept {
  constexpr Bytes kEntry = sizeof(std::uint64_t);
  const Bytes size = span.size / page_size() * kEntry;
  const Bytes offset = address_of(span.data) / page_size() * kEntry;
  return pread(fd_, entries_.data(), size, offset) == size;
}

PageMap::Page PageMap::at(Bytes offset) const noexcept {
  const std::uint64_t entry = entries_[offset / page_size()];
  if ((entry & kInSwap) != 0) return Page::kElsewhere;
  if ((entry & kPresent) == 0) return Page::kAbsent;
  return (entry & kOfFile) != 0 ? Page::kOfFile : Page::kOwn;
}

std::optional<Bytes> PageMap::count(Span span, std::initializer_list<Page> states) noexcept {
  const Bytes page = page_size();
  Bytes found = 0;
  for (Bytes done = 0; done < span.size; done += window()) {
    const Span part = span.part(done, std::min(window(), span.size - done));
    if (!try_read(part)) return std::nullopt;
    for (Bytes offset = 0; offset + page <= part.size; offset += page) {
      if (std::ranges::find(states, at(offset)) != states.end()) found += page;
    }
  }
  return found;
}

// mincore would also count a file's cached pages that are not mapped here.
Bytes absent_bytes(Span span) {
  return PageMap().count(span, {PageMap::Page::kAbsent, PageMap::Page::kElsewhere}).value_or(0);
}

bool matches_its_file(Span span) {
  return PageMap().count(span, {PageMap::Page::kOwn, PageMap::Page::kElsewhere}) == 0;
}

std::vector<FileMapping> file_mappings() {
  std::vector<FileMapping> mappings;
  std::ifstream maps("/proc/self/maps");
  for (std::string line; std::getline(maps, line);) {
    if (auto mapping = parse_mapping(line)) mappings.push_back(std::move(*mapping));
  }
  return mappings;
}

std::map<std::byte*, Bytes> stored_bytes_by_mapping() {
  std::map<std::byte*, Bytes> stored;
  std::byte* current = nullptr;
  std::ifstream smaps("/proc/self/smaps");
  for (std::string line; std::getline(smaps, line);) {
    if (line.find(':') > line.find(' ')) {  // a mapping's heading, and not one of its fields
      const std::optional<FileMapping> mapping = parse_mapping(line);
      current = mapping ? mapping->span.data : nullptr;
    } else if (current != nullptr &&
               (line.starts_with("Anonymous:") || line.starts_with("Swap:"))) {
      stored[current] += std::stoll(line.substr(line.find(':') + 1)) * kKiB;
    }
  }
  return stored;
}

bool maps_file_privately(Span span) {
  return std::ranges::any_of(file_mappings(), [&](const FileMapping& mapping) {
    return mapping.span.data <= span.data && span.end() <= mapping.span.end() && mapping.writable &&
           !mapping.shared && !mapping.executable;
  });
}

bool still_exists(const FileMapping& mapping) noexcept {
  std::array<char, 64> link{};
  std::ignore = std::snprintf(link.data(), link.size(), "/proc/self/map_files/%" PRIx64 "-%" PRIx64,
                              address_of(mapping.span.data), address_of(mapping.span.end()));
  std::array<char, PATH_MAX> path{};
  const ssize_t size = readlink(link.data(), path.data(), path.size());
  if (size >= 0) return mapping.path == std::string_view(path.data(), size);
  return errno != ENOENT || access("/proc/self/map_files", F_OK) != 0;
}

void page_out(Span span) noexcept { drop_pages(span, Sharing::kPrivate); }

void discard(Span span) noexcept { drop_pages(span, Sharing::kShared); }

std::optional<Bytes> address_limit() {
  rlimit limit{};
  if (getrlimit(RLIMIT_AS, &limit) != 0 || limit.rlim_cur == RLIM_INFINITY) return std::nullopt;
  return static_cast<Bytes>(limit.rlim_cur);
}

bool is_mapped(Span span) noexcept { return msync(span.data, 1, MS_ASYNC) == 0; }

}  // namespace ebbtide::os
