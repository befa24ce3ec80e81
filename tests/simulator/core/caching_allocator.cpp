#include "simulator/core/caching_allocator.h"

#include <sstream>

namespace ebbtide::sim {
namespace {

constexpr size_t kMinBlock = 512;
// In MiB, before scaling.
constexpr size_t kLargestSmall = 1;
constexpr size_t kSmallSegment = 2;
constexpr size_t kMediumSegment = 20;
constexpr size_t kSmallestLarge = 10;
constexpr size_t kLargeRounding = 2;

size_t round_up(size_t size, size_t unit) { return (size + unit - 1) / unit * unit; }

std::array<Gauge*, 7> gauges(MemoryStats& stats) {
  return {&stats.allocations,         &stats.segments,     &stats.requested_bytes,
          &stats.allocated_bytes,     &stats.active_bytes, &stats.reserved_bytes,
          &stats.small_reserved_bytes};
}

}  // namespace

void* CachingAllocator::allocate(size_t size, StreamId stream) {
  if (size == 0) return nullptr;
  if (successes_left_ > 0) {
    --successes_left_;
  } else if (failures_left_ > 0) {
    --failures_left_;
    refuse(size, " This failure was injected.");
  }
  collect_deferred();
  const size_t rounded = round_up(size, kMinBlock);
  const bool small = rounded <= scaled(kLargestSmall);
  Block* block = find_free(rounded, stream, small);
  if (block == nullptr) block = add_segment(rounded, stream, small);
  if (block == nullptr) {
    empty_cache();
    ++stats_.num_alloc_retries;
    block = add_segment(rounded, stream, small);
  }
  if (block == nullptr) refuse(size, "");

  const size_t rest = block->size - rounded;
  if (small ? rest >= kMinBlock : rest > scaled(kLargestSmall)) split(*block, rounded);
  block->state = State::kAllocated;
  block->requested = size;
  stats_.allocations.add(1);
  stats_.requested_bytes.add(size);
  stats_.allocated_bytes.add(block->size);
  stats_.active_bytes.add(block->size);
  driver_.checker().allocate({block->data, size});
  return block->data;
}

void CachingAllocator::free(void* data) {
  if (data == nullptr) return;
  const auto found = blocks_.find(static_cast<std::byte*>(data));
  if (found == blocks_.end() || found->second.state != State::kAllocated) {
    return driver_.checker().report({"the host", std::nullopt, driver_.host_clock()}, "frees",
                                    {data, 0}, "which is not a device allocation");
  }
  Block& block = found->second;
  stats_.allocations.remove(1);
  stats_.allocated_bytes.remove(block.size);

  Event users;
  for (const StreamId user : block.users) {
    const Event event = driver_.record(user);
    users.clock.join(event.clock);
    users.time = std::max(users.time, event.time);
  }
  VectorClock after = driver_.record(block.stream).clock;
  after.join(users.clock);
  driver_.retire_block(block.stream, after, {data, block.requested});
  if (block.users.empty()) return make_free(block);
  block.users.clear();
  block.state = State::kDeferred;
  deferred_.emplace_back(&block, std::move(users));
}

void CachingAllocator::record_stream(const void* data, StreamId stream) {
  const auto found = blocks_.find(static_cast<const std::byte*>(data));
  if (found == blocks_.end() || found->second.state != State::kAllocated) return;
  Block& block = found->second;
  if (stream == block.stream) return;
  std::erase(block.users, stream);
  block.users.push_back(stream);
}

void CachingAllocator::empty_cache() {
  for (const auto& [block, event] : deferred_) driver_.synchronize(event);
  for (const auto& [block, event] : deferred_) make_free(*block);
  deferred_.clear();

  bool synchronised = false;
  for (auto it = blocks_.begin(); it != blocks_.end();) {
    const Block& block = it->second;
    if (block.state != State::kFree || block.size != block.segment_size) {
      ++it;
      continue;
    }
    if (!synchronised) driver_.synchronize(driver_.record_all());
    synchronised = true;
    driver_.free(Space::kDevice, block.data, block.size);
    stats_.segments.remove(1);
    stats_.reserved_bytes.remove(block.size);
    if (block.small) stats_.small_reserved_bytes.remove(block.size);
    free_.erase(key(block));
    it = blocks_.erase(it);
  }
}

void CachingAllocator::set_fraction(double fraction) {
  if (!(fraction >= 0 && fraction <= 1)) {
    throw std::invalid_argument("the fraction is " + std::to_string(fraction) + "; use 0 to 1");
  }
  fraction_ = fraction;
}

void CachingAllocator::fail_allocation(uint64_t nth, uint64_t count) {
  successes_left_ = nth == 0 ? 0 : nth - 1;
  failures_left_ = nth == 0 ? 0 : count;
}

void CachingAllocator::reset_peak_stats() {
  for (Gauge* gauge : gauges(stats_)) gauge->peak = gauge->current;
}

void CachingAllocator::reset_accumulated_stats() {
  for (Gauge* gauge : gauges(stats_)) gauge->added = gauge->removed = 0;
  stats_.num_alloc_retries = stats_.num_ooms = 0;
}

size_t CachingAllocator::cap() const {
  return static_cast<size_t>(fraction_ * static_cast<double>(driver_.config().capacity));
}

CachingAllocator::Block* CachingAllocator::find_free(size_t size, StreamId stream, bool small) {
  const auto best = free_.lower_bound({stream, small, size, 0, nullptr});
  if (best == free_.end()) return nullptr;
  Block& block = blocks_.at(std::get<std::byte*>(*best));
  if (block.stream != stream || block.small != small) return nullptr;
  free_.erase(best);
  return &block;
}

CachingAllocator::Block* CachingAllocator::add_segment(size_t size, StreamId stream, bool small) {
  size_t total = round_up(size, scaled(kLargeRounding));
  if (size < scaled(kSmallestLarge)) total = scaled(small ? kSmallSegment : kMediumSegment);
  if (stats_.reserved_bytes.current + total > cap()) return nullptr;
  std::byte* data = driver_.malloc(Space::kDevice, total);
  if (data == nullptr) return nullptr;
  stats_.segments.add(1);
  stats_.reserved_bytes.add(total);
  if (small) stats_.small_reserved_bytes.add(total);
  const Block block{data, total, next_segment_++, total, stream, small};
  return &blocks_.emplace(data, block).first->second;
}

void CachingAllocator::split(Block& block, size_t size) {
  Block rest = block;
  rest.data += size;
  rest.size -= size;
  block.size = size;
  free_.insert(key(rest));
  blocks_.emplace(rest.data, rest);
}

void CachingAllocator::make_free(Block& block) {
  stats_.requested_bytes.remove(block.requested);
  stats_.active_bytes.remove(block.size);
  block.state = State::kFree;
  const auto merges = [segment = block.segment](const Block& other) {
    return other.segment == segment && other.state == State::kFree;
  };
  auto it = blocks_.find(block.data);
  if (const auto next = std::next(it); next != blocks_.end() && merges(next->second)) {
    free_.erase(key(next->second));
    block.size += next->second.size;
    blocks_.erase(next);
  }
  if (it != blocks_.begin() && merges(std::prev(it)->second)) {
    Block& previous = std::prev(it)->second;
    free_.erase(key(previous));
    previous.size += block.size;
    it = std::prev(blocks_.erase(it));
  }
  free_.insert(key(it->second));
}

void CachingAllocator::collect_deferred() {
  std::erase_if(deferred_, [&](const std::pair<Block*, Event>& entry) {
    if (!driver_.query(entry.second)) return false;
    make_free(*entry.first);
    return true;
  });
}

void CachingAllocator::refuse(size_t size, std::string_view remark) {
  ++stats_.num_ooms;
  const MemoryInfo info = driver_.memory_info();
  std::ostringstream text;
  text << "sim out of memory. Tried to allocate " << size << " bytes. The device has " << info.total
       << ", of which " << info.free << " are free and " << cap() << " allowed; "
       << stats_.allocated_bytes.current << " are allocated and " << stats_.reserved_bytes.current
       << " reserved." << remark;
  throw OutOfMemory(text.str());
}

}  // namespace ebbtide::sim
