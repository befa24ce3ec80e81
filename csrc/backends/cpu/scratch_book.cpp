#include "backends/cpu/scratch_book.h"

#include <algorithm>
#include <cmath>

namespace ebbtide {
namespace {

// The headroom covers less.
constexpr Bytes kLeastScratch = 8 * kMiB;
// Scratch is assumed to grow with the arguments, but only so far from a call that was seen.
constexpr double kFurthestScaling = 16;

}  // namespace

bool ScratchBook::Running::has_grown() const {
  return highest_overhead - overhead_before >= kLeastScratch;
}

ScratchBook::Key ScratchBook::key_of(const Operation& operation, Bytes size) {
  return {operation.info.kind, static_cast<int>(3 * std::log2(static_cast<double>(size + 1)))};
}

ScratchBook::Running* ScratchBook::find(const Operation& operation) {
  const auto found = std::ranges::find(running_, &operation, &Running::operation);
  return found != running_.end() ? &*found : nullptr;
}

ScratchBook::Running& ScratchBook::enter(const Operation& operation, Bytes overhead, bool tight) {
  if (Running* known = find(operation)) return *known;
  const Bytes size = operation.argument_bytes;
  Running& running = running_.emplace_back(Running{&operation, size, overhead, overhead});
  if (operation.info.kind == kUntraced) return running;
  const auto history = histories_.find(key_of(operation, size));
  running.learnt = predict(operation, size);
  const bool seen = history != histories_.end() && history->second.watched;
  running.watched = running.learnt.most > 0 || (tight && !seen);
  return running;
}

// From this size's history, or else from that of the nearest smaller size.
Scratch ScratchBook::predict(const Operation& operation, Bytes size) const {
  const Key key = key_of(operation, size);
  auto entry = histories_.upper_bound(key);
  if (entry == histories_.begin() || (--entry)->first.first != key.first) return {};
  const auto& [last, before, watched] = entry->second;
  const Sample& larger = last.growth > before.growth ? last : before;
  if (larger.growth == 0 || larger.estimate != operation.scratch.most) return {};
  const double scale = static_cast<double>(size + 1) / static_cast<double>(larger.size + 1);
  if (scale > kFurthestScaling || (entry->first != key && larger.transient == 0)) return {};
  // Once may have been another thread's doing, which must not get an operator refused.
  const bool same = last.size == size && before.size == size && last.estimate == before.estimate;
  // The last moments of its growth fell between two measurements.
  const auto most = static_cast<Bytes>(static_cast<double>(larger.growth) * scale * 1.125);
  return {.least = same ? std::min(last.transient, before.transient) : 0, .most = most};
}

void ScratchBook::observe(Bytes overhead) {
  for (Running& running : running_) {
    running.highest_overhead = std::max(running.highest_overhead, overhead);
  }
}

void ScratchBook::end(const Operation& operation, Bytes overhead) {
  const Running* const entry = find(operation);
  if (entry == nullptr) return;
  const Running running = *entry;
  running_.erase(running_.begin() + (entry - running_.data()));
  // One that was refused has shown nothing.
  const bool ran = running.has_grown() || running.set_aside >= running.expected().least;
  if (operation.info.kind == kUntraced || !ran || !(running.watched || running.has_grown())) return;
  const auto notable = [](Bytes size) { return size >= kLeastScratch ? size : 0; };
  History& history = histories_[key_of(operation, running.size)];
  history.before = history.last;
  history.last = {
      .size = running.size,
      .estimate = operation.scratch.most,
      .growth = notable(running.highest_overhead - running.overhead_before),
      .transient = notable(running.highest_overhead - std::max(running.overhead_before, overhead))};
  history.watched = history.watched || running.watched;
}

void ScratchBook::watch_again() {
  for (auto& [key, history] : histories_) history.watched = false;
}

bool ScratchBook::watches() const { return std::ranges::any_of(running_, &Running::watched); }

Bytes ScratchBook::set_aside() const {
  Bytes sum = 0;
  for (const Running& running : running_) sum += running.set_aside;
  return sum;
}

Bytes ScratchBook::taken(Bytes overhead) const {
  Bytes before = overhead;
  for (const Running& running : running_) {
    if (running.set_aside > 0) before = std::min(before, running.overhead_before);
  }
  return std::min(overhead - before, set_aside());
}

}  // namespace ebbtide
