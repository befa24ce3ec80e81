#include "backends/cpu/pages/mapped_files.h"

#include <algorithm>
#include <cstdlib>
#include <thread>
#include <tuple>

#include "base/range_set.h"
#include "os/clean_pages.h"
#include "os/guard.h"

namespace ebbtide {
namespace {

// Less is not worth a release.
constexpr Bytes kNotableGrowth = 4 * kMiB;
// Cached pages are mapped at 10 GB/s, and the watchdog may sleep for 25 ms.
constexpr Bytes kNearBudget = 256 * kMiB;
constexpr Bytes kAtBudget = 16 * kMiB;
// Growth that proves to be code is looked into for at most this share of the time.
constexpr double kShareInVain = 0.05;
constexpr Seconds kInUseFor = 2;
constexpr Seconds kPatienceForGate = 0.2;
constexpr Bytes kLeastForGate = 8 * kMiB;   // of mappings
constexpr Bytes kLeastLeftOver = 1 * kMiB;  // after paging out, which skips a few pages anywhere
constexpr std::size_t kMostKnownAnonymous = 64;

os::Span common_part(os::Span one, os::Span other) {
  std::byte* const from = std::max(one.data, other.data);
  return {from, std::max<Bytes>(std::min(one.end(), other.end()) - from, 0)};
}

std::vector<os::Span> without(const std::vector<os::Span>& parts, os::Span hole) {
  std::vector<os::Span> rest;
  for (const os::Span part : parts) {
    std::byte* const from = std::clamp(hole.data, part.data, part.end());
    std::byte* const to = std::clamp(hole.end(), part.data, part.end());
    if (from > part.data) rest.push_back({part.data, from - part.data});
    if (to < part.end()) rest.push_back({to, part.end() - to});
  }
  return rest;
}

}  // namespace

void MappedFiles::claim(os::Span pages) {
  const std::lock_guard lock(mutex_);
  claims_.try_emplace(pages.data, Claim{pages});
}

void MappedFiles::disclaim(os::Span pages) noexcept {
  const std::lock_guard lock(mutex_);
  if (const auto claim = claims_.extract(pages.data)) claimed_bytes_ -= claim.mapped().resident;
}

void MappedFiles::count_claimed(os::Span pages, Bytes more) noexcept {
  const std::lock_guard lock(mutex_);
  const auto claim = claims_.find(pages.data);
  if (claim == claims_.end()) return;
  claim->second.resident += more;
  claimed_bytes_ += more;
}

void MappedFiles::begin_use(const void* user, os::Span pages, Use use) {
  const std::lock_guard lock(mutex_);
  const bool known = std::ranges::any_of(uses_, [&](const UsedPages& used) {
    return used.user == user && used.use == use && used.pages.data == pages.data &&
           used.pages.size == pages.size;
  });
  if (!known) uses_.push_back({user, pages, use});
  has_uses_ = true;
}

void MappedFiles::end_use(const void* user, os::Span pages) noexcept {
  const std::lock_guard lock(mutex_);
  std::erase_if(uses_,
                [&](auto& used) { return used.user == user && used.pages.data == pages.data; });
}

void MappedFiles::end_uses(const void* user, const ProcessMemory* process) noexcept {
  if (!has_uses_) return;
  std::unique_lock lock(mutex_);
  bool any_read = false;
  for (UsedPages& used : uses_)
    any_read = any_read || (used.user == user && used.use == Use::kRead);
  lock.unlock();
  try {
    if (any_read && process != nullptr) relieve(*process, process->read());
  } catch (const std::exception&) {
    // The watchdog tries again.
  }
  lock.lock();
  std::erase_if(uses_, [&](const UsedPages& used) { return used.user == user; });
  has_uses_ = !uses_.empty();
}

bool MappedFiles::holds(os::Span span) {
  const std::lock_guard lock(mutex_);
  if (mappings_.overlap(span)) return true;
  if (std::ranges::find(known_anonymous_, span.data) != known_anonymous_.end()) return false;
  catch_up();
  mappings_.refresh();
  if (mappings_.overlap(span)) {
    std::ignore = os::gate::try_install();  // now, so that it holds by the time that it is needed
    return true;
  }
  known_anonymous_.push_back(span.data);
  if (known_anonymous_.size() > kMostKnownAnonymous) known_anonymous_.pop_front();
  return false;
}

bool MappedFiles::relieve(const ProcessMemory& process, const MemoryUse& use) {
  if (process.counts_whole_mappings()) return false;
  if (os::gate::log_is_filling()) {
    const std::lock_guard lock(mutex_);
    catch_up();
  }
  const Bytes growth = unclaimed(use) - least_unclaimed_;
  if (growth < 0) least_unclaimed_ = unclaimed(use);
  const Bytes room = budget_ - use.resident;
  if (growth < kNotableGrowth || room > kNearBudget) return false;
  if (room > kAtBudget && growth < room / 4 && now() < rests_until_) return false;
  const std::lock_guard lock(mutex_);
  return release_all(process);
}

void MappedFiles::release(const ProcessMemory& process) {
  if (process.counts_whole_mappings()) return;
  const std::lock_guard lock(mutex_);
  release_all(process);
  if (!worth_a_gate() || gate_held_) return;
  const Seconds deadline = now() + kPatienceForGate;
  while (!os::gate::try_install() && now() < deadline) {
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  release_all(process);
}

bool MappedFiles::in_use() const { return now() - gained_at_ < kInUseFor; }

// Returns whether data was resident. A reader may map as much as is released meanwhile, so a count
// that rises shows that too.
bool MappedFiles::release_all(const ProcessMemory& process) {
  const Seconds start = now();
  const Bytes before = unclaimed(process.read());
  Bytes after = before;
  bool found_data = false;
  // The list that there is serves first, since a fast reader does not wait.
  for (bool fresh = false, first = true; !fresh && !found_data; first = false) {
    gate_held_ = worth_a_gate() && os::gate::try_install();
    catch_up();
    fresh = !first || mappings_.outdated();
    if (fresh) mappings_.refresh();
    release_each();
    after = unclaimed(process.read());
    found_data = !mappings_.all().empty() && std::abs(before - after) >= kMiB;
  }
  // Only a release that finds nothing proves that the rest is no data.
  least_unclaimed_ = found_data ? std::min(least_unclaimed_.load(), after) : after;
  if (!gate_held_ && worth_a_gate()) std::ignore = os::gate::try_install();
  if (found_data) gained_at_ = now();
  rests_until_ = found_data ? 0 : now() + (now() - start) / kShareInVain;
  return found_data;
}

bool MappedFiles::worth_a_gate() {
  Bytes mapped = 0;
  for (const DataMappings::Entry& mapping : mappings_.all()) mapped += mapping.span.size;
  return mapped >= kLeastForGate;
}

void MappedFiles::catch_up() {
  if (os::gate::installations() == 0) return;
  if (os::gate::Closed gate; gate) mappings_.read_log(gate);
}

void MappedFiles::release_each() {
  if (mappings_.all().empty()) return;
  os::PageMap pages;
  if (gate_held_) mappings_.find_pristine(pages);
  for (DataMappings::Entry& mapping : mappings_.all()) {
    for (const os::Span part : unclaimed_parts(mapping.span, /*without_whole_uses=*/true)) {
      release_part(mapping, part, pages);
    }
  }
}

// Discarding is some ten times faster than paging out, and leaves the pages in the cache. But in a
// private mapping that is writable it could fail a system call, so there it is the last resort.
void MappedFiles::release_part(DataMappings::Entry& mapping, os::Span part, os::PageMap& pages) {
  if (!gate_held_ || !mapping.gated) return os::page_out(part);
  if (mapping.shared || !mapping.writable) return discard_part(mapping, part, pages);
  // RLIMIT_DATA might refuse to make the pages writable again.
  if (os::data_limit()) return os::page_out(part);
  std::vector<os::Span> rest{part};
  for (const UsedPages& used : uses_) {
    const os::Span read = common_part(part, used.pages);
    if (used.use != Use::kRead || read.size == 0) continue;
    discard_part(mapping, read, pages);
    rest = without(rest, read);
  }
  for (const os::Span other : rest) {
    os::page_out(other);
    if (pages.count(other, {os::PageMap::Page::kOfFile}) >= kLeastLeftOver) {
      discard_part(mapping, other, pages);
    }
  }
}

void MappedFiles::discard_part(DataMappings::Entry& mapping, os::Span part, os::PageMap& pages) {
  const bool all_clean = mapping.shared || mapping.pristine.value_or(false);
  if (!all_clean && mapping.writable) Guard::install_handler();
  os::gate::Closed gate;
  if (!gate) return os::page_out(part);
  mappings_.read_log(gate);
  if (mapping.changed) return;
  // Advice that was given for a part of it, or a call that passed the gate by.
  if (!os::still_exists(mapping)) return mappings_.mark_changed(mapping);
  all_clean ? os::discard(part) : clean_pages::discard(gate, pages, part, mapping.writable);
}

std::vector<os::Span> MappedFiles::unclaimed_parts(os::Span span, bool without_whole_uses) const {
  std::vector<os::Span> parts;
  std::byte* from = span.data;
  auto claim = claims_.upper_bound(span.data);
  if (claim != claims_.begin()) --claim;
  for (; claim != claims_.end() && claim->first < span.end(); ++claim) {
    if (claim->first > from) parts.push_back({from, claim->first - from});
    from = std::max(from, claim->second.pages.end());
  }
  if (from < span.end()) parts.push_back({from, span.end() - from});
  for (const UsedPages& used : uses_) {
    if (without_whole_uses && used.use == Use::kWhole) parts = without(parts, used.pages);
  }
  return parts;
}

MappedFiles::Resident MappedFiles::count_resident(const MemoryUse& use, os::Spans others) {
  const std::lock_guard lock(mutex_);
  if (std::abs(unclaimed(use) - unclaimed_when_counted_) >= kMiB) {
    unclaimed_when_counted_ = unclaimed(use);
    catch_up();
    mappings_.refresh();
  }
  os::PageMap pages;
  RangeSet counted;
  Resident resident;
  const auto count = [&](os::Span span, bool is_file) {
    Bytes found = 0;
    for (const os::Span part : unclaimed_parts(span, /*without_whole_uses=*/false)) {
      const Bytes address = os::address_of(part.data);
      const Bytes fresh = part.size - counted.overlap(address, part.size);
      if (fresh == 0) continue;
      counted.add(address, part.size);
      const auto present = pages.count(part, {os::PageMap::Page::kOfFile, os::PageMap::Page::kOwn});
      found += std::min(present.value_or(is_file ? 0 : part.size), fresh);
    }
    resident.total += found;
    return found;
  };
  for (const DataMappings::Entry& mapping : mappings_.all()) {
    if (os::still_exists(mapping)) resident.by_file[mapping.path] += count(mapping.span, true);
  }
  for (const os::Span other : others) count(os::whole_pages(other), false);
  return resident;
}

}  // namespace ebbtide
