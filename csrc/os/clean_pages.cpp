#include "os/clean_pages.h"

#include <algorithm>
#include <atomic>

namespace ebbtide::clean_pages {
namespace {

using Page = os::PageMap::Page;

// A thread may reach the handler at any time after the protection has lifted, but each only once.
// A real crash uses these up in a few milliseconds.
constexpr int kMostLateFaults = 4096;

std::atomic<bool> is_protecting{false};
std::atomic<int> late_faults_left{0};

// From the first to the last of the file's pages in the window that was read.
os::Span part_with_file_pages(const os::PageMap& pages, os::Span window) {
  const Bytes page = os::page_size();
  Bytes from = 0;
  Bytes to = window.size;
  while (from < to && pages.at(from) != Page::kOfFile) from += page;
  while (from < to && pages.at(to - page) != Page::kOfFile) to -= page;
  return window.part(from, to - from);
}

// Nothing may store to the part meanwhile.
void discard_unchanged(os::PageMap& pages, os::Span part) {
  if (!pages.try_read(part)) return;
  const Bytes page = os::page_size();
  const auto is_clean = [&](Bytes offset) {
    return pages.at(offset) == Page::kOfFile || pages.at(offset) == Page::kAbsent;
  };
  for (Bytes from = 0, to = 0; from < part.size; from = to + page) {
    for (to = from; to < part.size && is_clean(to);) to += page;
    if (to > from) os::discard(part.part(from, to - from));
  }
}

}  // namespace

void discard(os::gate::Closed& gate, os::PageMap& pages, os::Span span, bool writable) noexcept {
  for (Bytes done = 0; done < span.size; done += pages.window()) {
    const os::Span window = span.part(done, std::min(pages.window(), span.size - done));
    if (!pages.try_read(window)) return;
    const os::Span part = part_with_file_pages(pages, window);
    if (part.size == 0) continue;
    if (!writable) {
      discard_unchanged(pages, part);
      continue;
    }
    is_protecting = true;
    const bool is_protected = gate.try_protect(part, os::Access::kRead);
    if (is_protected) discard_unchanged(pages, part);
    // This only joins mappings again, so a failure is a passing shortage in the kernel.
    while (is_protected && !gate.try_protect(part, os::Access::kReadWrite)) os::sleep_briefly();
    late_faults_left = kMostLateFaults;
    is_protecting = false;
  }
}

bool may_explain_fault() noexcept {
  if (!is_protecting) return late_faults_left > 0 && late_faults_left-- > 0;
  os::sleep_briefly();
  return true;
}

}  // namespace ebbtide::clean_pages
