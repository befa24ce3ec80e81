#include "simulator/core/race_checker.h"

#include <sstream>
#include <utility>

namespace ebbtide::sim {
namespace {

constexpr size_t kMostReports = 100;

std::string describe(std::string_view name, std::optional<StreamId> stream) {
  if (!stream) return std::string(name);
  return std::string(name) + " on stream " + std::to_string(static_cast<uint32_t>(*stream));
}

}  // namespace

VectorClock RaceChecker::free(const Actor& actor, Span span) {
  check(actor, "frees", span, Access::kWrite);
  live_.erase(span.begin());
  VectorClock ordered;
  const auto add = [&](const Use& use) {
    ordered.raise(use.stream, std::min(use.tick, actor.clock[use.stream]));
  };
  for (auto it = first_past(span.begin()); it != ranges_.end() && it->first < span.end(); ++it) {
    if (it->second.write) add(*it->second.write);
    for (const Use& read : it->second.reads) add(read);
  }
  return ordered;
}

void RaceChecker::forget(Span span) {
  const auto first = split(span.begin());
  ranges_.erase(first, split(span.end()));
}

void RaceChecker::access(const Actor& actor, Span span, Access access) {
  if (span.size == 0) return;
  const std::string_view verb = access == Access::kRead ? "reads" : "writes";
  if (!is_live(span)) {
    return report(actor, verb, span, "which were freed, or reach past their allocation");
  }
  check(actor, verb, span, access);
  if (!actor.stream) return;
  const Use use{intern(actor.name), *actor.stream, actor.clock[*actor.stream]};
  if (access == Access::kRead) return add_read(span, use);
  forget(span);
  ranges_.emplace(span.begin(), Range{span.end(), use, {}});
}

void RaceChecker::report(const Actor& actor, std::string_view verb, Span span,
                         std::string_view problem) {
  if (reports_.size() == kMostReports) {
    ++unreported_;
    return;
  }
  std::ostringstream text;
  text << describe(actor.name, actor.stream) << ' ' << verb << ' ' << span.size << " bytes at "
       << span.data << ", " << problem;
  reports_.push_back(text.str());
}

std::vector<std::string> RaceChecker::take_reports() {
  if (const size_t more = std::exchange(unreported_, 0)) {
    reports_.push_back("and " + std::to_string(more) + " more");
  }
  return std::exchange(reports_, {});
}

bool RaceChecker::is_live(Span span) const {
  const auto next = live_.upper_bound(span.begin());
  return next != live_.begin() && span.begin() < span.end() &&
         span.end() <= std::prev(next)->second;
}

Span RaceChecker::block_at(const void* data) const {
  const Span byte{data, 1};
  if (!is_live(byte)) return {};
  const auto& [begin, end] = *std::prev(live_.upper_bound(byte.begin()));
  return {byte.bytes() - (byte.begin() - begin), end - begin};
}

void RaceChecker::check(const Actor& actor, std::string_view verb, Span span, Access access) {
  const auto races = [&](const Use& use, const std::string& kind) {
    if (actor.clock[use.stream] >= use.tick) return false;
    report(actor, verb, span, "unordered with a " + kind + " by " + describe(use.name, use.stream));
    return true;
  };
  for (auto it = first_past(span.begin()); it != ranges_.end() && it->first < span.end(); ++it) {
    if (it->second.write && races(*it->second.write, "write")) return;
    if (access == Access::kRead) continue;
    for (const Use& read : it->second.reads) {
      if (races(read, "read")) return;
    }
  }
}

void RaceChecker::add_read(Span span, const Use& use) {
  split(span.end());
  auto it = split(span.begin());
  for (uintptr_t at = span.begin(); at < span.end(); at = (it++)->second.end) {
    if (it == ranges_.end() || it->first > at) {
      const uintptr_t end = it == ranges_.end() ? span.end() : std::min(it->first, span.end());
      it = ranges_.emplace_hint(it, at, Range{end, std::nullopt, {}});
    }
    std::erase_if(it->second.reads, [&](const Use& read) { return read.stream == use.stream; });
    it->second.reads.push_back(use);
  }
}

RaceChecker::Ranges::iterator RaceChecker::first_past(uintptr_t address) {
  const auto next = ranges_.upper_bound(address);
  return next != ranges_.begin() && std::prev(next)->second.end > address ? std::prev(next) : next;
}

// Returns the first range that starts at or after the address.
RaceChecker::Ranges::iterator RaceChecker::split(uintptr_t address) {
  const auto it = first_past(address);
  if (it == ranges_.end() || it->first >= address) return it;
  const auto tail = ranges_.emplace_hint(std::next(it), address, it->second);
  it->second.end = address;
  return tail;
}

std::string_view RaceChecker::intern(std::string_view name) {
  const auto known = names_.find(name);
  return known != names_.end() ? *known : *names_.emplace(name).first;
}

}  // namespace ebbtide::sim
