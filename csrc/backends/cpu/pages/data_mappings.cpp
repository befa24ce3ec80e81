#include "backends/cpu/pages/data_mappings.h"

#include <algorithm>
#include <set>

namespace ebbtide {
namespace {

constexpr std::size_t kMostNewFiles = 256;
// Page by page. For more, the kernel's sums are faster, whose cost goes by what is resident.
constexpr Bytes kMostScanned = 4 * kGiB;

bool spans_meet(os::Span one, os::Span other) {
  const Bytes distance = os::address_of(other.data) - os::address_of(one.data);
  return distance >= 0 ? distance < one.size : -distance < other.size;
}

// The first entry that ends after the span begins.
template <typename Entries>
auto first_reaching(Entries& entries, os::Span span) {
  return std::ranges::partition_point(
      entries, [&](const auto& entry) { return entry.span.end() <= span.data; });
}

bool is_named_like_data(std::string_view path) {
  // Shared memory stays in RAM when it is unmapped, so it would only be hidden from the count. A
  // file that the user keeps in /dev/shm is there with or without this process.
  if (path.starts_with("/dev/shm/")) {
    return !path.ends_with(" (deleted)") && !path.starts_with("/dev/shm/torch_");
  }
  // A library has no executable part yet while it is being loaded.
  const std::string_view name = path.substr(path.rfind('/'));
  return !path.starts_with("/dev/") && !path.starts_with("/sys/") && !path.starts_with("/memfd:") &&
         !path.starts_with("/usr/lib/locale/") && !path.starts_with("/SYSV") &&
         !path.starts_with("/[") && !name.ends_with(".so") &&
         name.find(".so.") == std::string_view::npos;
}

}  // namespace

bool DataMappings::overlap(os::Span span) const {
  const auto entry = first_reaching(entries_, span);
  return entry != entries_.end() && spans_meet(entry->span, span);
}

void DataMappings::refresh() {
  new_files_.reserve(kMostNewFiles);
  std::vector<os::FileMapping> found = os::file_mappings();
  std::set<std::string> programs;
  for (const os::FileMapping& mapping : found) {
    if (mapping.executable) programs.insert(mapping.path);
  }
  const bool log_is_whole = installations_ == os::gate::installations();
  std::vector<Entry> entries;
  for (os::FileMapping& mapping : found) {
    if (!is_named_like_data(mapping.path) || programs.contains(mapping.path) ||
        views_.maps_spill_file(mapping.span.data)) {
      continue;
    }
    // How the mappings from before the gate were made cannot be told.
    const bool gated = !log_is_whole || was_made_through_gate(mapping);
    Entry& entry = entries.emplace_back(Entry{std::move(mapping), gated});
    const auto old = first_reaching(entries_, entry.span);
    if (log_is_whole && old != entries_.end() && !old->changed && old->inode == entry.inode &&
        old->span.data == entry.span.data && old->span.size == entry.span.size) {
      entry.pristine = old->pristine;
    }
  }
  entries_ = std::move(entries);
  new_files_.clear();
  missed_new_files_ = outdated_ = false;
  installations_ = os::gate::installations();
}

void DataMappings::find_pristine(os::PageMap& pages) {
  using Page = os::PageMap::Page;
  std::optional<std::map<std::byte*, Bytes>> stored;
  Bytes scanned = 0;
  for (Entry& entry : entries_) {
    if (entry.shared || entry.writable || entry.pristine) continue;
    std::optional<Bytes> own;
    if ((scanned += entry.span.size) <= kMostScanned) {
      own = pages.count(entry.span, {Page::kOwn, Page::kElsewhere});
    }
    if (!own && !stored) stored = os::stored_bytes_by_mapping();
    if (!own && stored->contains(entry.span.data)) own = stored->at(entry.span.data);
    entry.pristine = own == 0;
  }
}

bool DataMappings::was_made_through_gate(const os::FileMapping& mapping) const {
  const auto old = first_reaching(entries_, mapping.span);
  const auto meets = [&](os::Span span) { return spans_meet(span, mapping.span); };
  return missed_new_files_ || std::ranges::any_of(new_files_, meets) ||
         (old != entries_.end() && old->gated && old->inode == mapping.inode && meets(old->span));
}

void DataMappings::read_log(os::gate::Closed& gate) noexcept {
  while (const std::optional<os::gate::Change> change = gate.next_change()) {
    auto entry = first_reaching(entries_, change->span);
    for (; entry != entries_.end() && spans_meet(entry->span, change->span); ++entry) {
      mark_changed(*entry);
    }
    if (!change->maps_file) continue;
    outdated_ = true;
    if (new_files_.size() < new_files_.capacity()) {
      new_files_.push_back(change->span);
    } else {
      missed_new_files_ = true;
    }
  }
}

}  // namespace ebbtide
