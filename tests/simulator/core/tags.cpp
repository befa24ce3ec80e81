#include "simulator/core/tags.h"

#include <algorithm>
#include <array>
#include <cstring>

namespace ebbtide::sim {

namespace {

bool is_uniform(Tag tag) { return tag == kUnwritten || (tag & kUniform) != 0; }

}  // namespace

Tag mix(Tag tag, uint64_t value) {
  const std::array<uint64_t, 2> both{tag, value};
  return hash_bytes({both.data(), sizeof(both)});
}

Tag hash_bytes(Span span) {
  return std::hash<std::string_view>{}({static_cast<const char*>(span.data), span.size});
}

void Tags::set(Span span, Tag tag, size_t origin) {
  if (span.size == 0) return;
  erase(span);
  ranges_.emplace(span.begin(), Range{span.end(), tag, origin});
}

void Tags::erase(Span span) {
  if (span.size == 0) return;
  const auto first = split(span.begin());
  ranges_.erase(first, split(span.end()));
}

std::vector<Tags::Run> Tags::runs(Span span) const {
  std::vector<Run> found;
  size_t done = 0;
  for (auto it = first_past(span.begin()); it != ranges_.end() && it->first < span.end(); ++it) {
    const auto& [begin, range] = *it;
    const uintptr_t from = std::max(begin, span.begin());
    const Run run{from - span.begin(), std::min(range.end, span.end()) - from, true, range.tag,
                  is_uniform(range.tag) ? 0 : range.origin + (from - begin)};
    if (run.offset > done) found.push_back({done, run.offset - done, false, 0, 0});
    done = run.offset + run.size;
    Run* last = found.empty() ? nullptr : &found.back();
    if (last != nullptr && last->tagged && last->tag == run.tag &&
        (is_uniform(run.tag) || last->origin + last->size == run.origin)) {
      last->size += run.size;
    } else {
      found.push_back(run);
    }
  }
  if (done < span.size) found.push_back({done, span.size - done, false, 0, 0});
  return found;
}

bool Tags::any(Span span) const {
  const auto it = first_past(span.begin());
  return span.size != 0 && it != ranges_.end() && it->first < span.end();
}

Tag Tags::digest(Span span) const {
  Tag all = span.size;
  for (const Run& run : runs(span)) {
    all = mix(all, run.tagged ? mix(mix(run.tag, run.origin), run.size)
                              : hash_bytes(span.part(run.offset, run.size)));
  }
  return all;
}

Tags::Ranges::const_iterator Tags::first_past(uintptr_t address) const {
  const auto next = ranges_.upper_bound(address);
  return next != ranges_.begin() && std::prev(next)->second.end > address ? std::prev(next) : next;
}

// Returns the first range that starts at or after the address.
Tags::Ranges::iterator Tags::split(uintptr_t address) {
  const auto next = ranges_.lower_bound(address);
  if (next == ranges_.begin() || std::prev(next)->second.end <= address) return next;
  auto& [begin, head] = *std::prev(next);
  const Range tail{head.end, head.tag, head.origin + (address - begin)};
  head.end = address;
  return ranges_.emplace_hint(next, address, tail);
}

void spell_out(Tag tag, Span span) {
  std::memset(span.bytes(), 0, span.size);
  for (size_t bit = 0; bit < 64 && 8 * bit < span.size; ++bit) {
    span.bytes()[8 * bit] = static_cast<std::byte>(tag >> bit & 1);
  }
}

}  // namespace ebbtide::sim
