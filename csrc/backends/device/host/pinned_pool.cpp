#include "backends/device/host/pinned_pool.h"

#include <algorithm>
#include <bit>

#include "base/errors.h"

namespace ebbtide {
namespace {

// Room under the cap that is less than this part of the pinned memory stays unused, if no pinned
// slab fits in it.
constexpr Bytes kRemnantsInPool = 64;

PoolOptions checked(PoolOptions options) {
  if (options.cap < 0 || options.largest_slab <= 0 || options.alignment > os::page_size() ||
      !std::has_single_bit(static_cast<std::uint64_t>(options.alignment))) {
    throw std::invalid_argument(
        "ebbtide: a host pool needs a cap of 0 or more, a positive slab size, and an alignment "
        "that is a power of two and at most a page.");
  }
  options.cap = std::min(options.cap, kUnlimited);
  return options;
}

std::string exactly(Bytes size) {
  return format_size(size) + (size < kKiB ? "" : " (" + std::to_string(size) + " bytes)");
}

template <typename Function>
void ignoring_errors(Function function) noexcept {
  try {
    function();
  } catch (...) {  // NOLINT(bugprone-empty-catch)
  }
}

}  // namespace

PinnedPool::PinnedPool(PoolOptions options, std::shared_ptr<SlabSource> source)
    : options_(checked(std::move(options))), source_(std::move(source)) {}

PinnedPool::~PinnedPool() {
  drain();
  if (held_ > 0 && options_.before_free) ignoring_errors(options_.before_free);
}

void PinnedPool::drain() noexcept {
  for (const auto& batch : pending(Completions::kAll)) {
    ignoring_errors([&] { batch.second->wait(); });
    retire(batch.first);
  }
}

std::optional<os::Span> PinnedPool::try_acquire(Bytes size, Completions events) {
  if (size <= 0) throw std::invalid_argument("ebbtide: a host block needs at least one byte.");
  if (size > cap()) return std::nullopt;
  {
    const std::lock_guard lock(mutex_);
    if (const auto span = take(size)) return span;
  }
  poll(events);
  return take_or_grow(size);
}

os::Span PinnedPool::acquire(Bytes size, Completions events) {
  std::optional<os::Span> span = try_acquire(size, events);
  for (bool waited = true; !span && waited;) {
    waited = wait_for_oldest(size, events);
    // Also when nothing is pending: another thread may just have freed the last batch.
    span = take_or_grow(size);
  }
  if (!span) throw BudgetError(refusal(size), held() + std::min(size, kUnlimited));
  return *span;
}

void PinnedPool::release(const std::byte* data, CompletionPtr event) {
  const std::lock_guard lock(mutex_);
  const auto block = block_in_use(data);
  in_use_ -= block->second.span.size;
  if (!event) return merge_and_list(block);

  block->second.state = State::kPending;
  const Ticket ticket = next_ticket_++;
  Batch& batch = pending_[ticket];
  if (const auto [known, is_new] = tickets_.try_emplace(event.get(), ticket); is_new) {
    batch.event = std::move(event);
  } else {
    batch = std::move(pending_.extract(std::exchange(known->second, ticket)).mapped());
  }
  batch.blocks.push_back(data);
}

std::shared_ptr<std::byte> PinnedPool::keep_alive(const std::byte* data) {
  const std::lock_guard lock(mutex_);
  return block_in_use(data)->second.slab->memory;
}

void PinnedPool::trim() {
  poll();
  const std::lock_guard slab_lock(slab_mutex_);
  std::unique_lock lock(mutex_);
  std::vector<SlabPtr> slabs = detach_idle(idle_bytes_);
  lock.unlock();
  give_back(std::move(slabs));
}

Bytes PinnedPool::held() const {
  const std::lock_guard lock(mutex_);
  return held_;
}

Bytes PinnedPool::in_use() const {
  const std::lock_guard lock(mutex_);
  return in_use_;
}

bool PinnedPool::is_pinned(const std::byte* data) const {
  const std::lock_guard lock(mutex_);
  return source_ != nullptr && !blocks_.at(data).slab->fallback;
}

Bytes PinnedPool::pageable() const {
  const std::lock_guard lock(mutex_);
  return pageable_;
}

std::int64_t PinnedPool::system_allocations() const {
  const std::lock_guard lock(mutex_);
  return system_allocations_;
}

std::optional<os::Span> PinnedPool::take_or_grow(Bytes size) {
  const std::lock_guard slab_lock(slab_mutex_);
  std::unique_lock lock(mutex_);
  if (const auto span = take(size)) return span;
  std::optional<std::vector<SlabPtr>> in_the_way = make_room(size);
  if (!in_the_way) return std::nullopt;
  lock.unlock();
  give_back(std::move(*in_the_way));
  Slab slab = make_slab(size, cap() - held());
  if (!slab.memory) return std::nullopt;
  lock.lock();
  add(std::move(slab), size);
  return take(size);
}

bool PinnedPool::grow(Bytes size) {
  const std::lock_guard slab_lock(slab_mutex_);
  if (size > cap() - held()) return false;
  Slab slab = pin_slab(size - padding_, size);
  if (!slab.memory) return false;
  const std::lock_guard lock(mutex_);
  add(std::move(slab), size);
  return true;
}

void PinnedPool::add(Slab slab, Bytes asked) {
  slab.serial = ++system_allocations_;
  slab.largest_so_far = largest_so_far_ = std::max(largest_so_far_, asked);
  held_ += slab.size;
  if (slab.fallback) pageable_ += slab.size;
  attach(std::make_shared<const Slab>(std::move(slab)));
}

PinnedPool::Slab PinnedPool::pin_slab(Bytes size, Bytes room) {
  const Bytes alignment = options_.alignment;
  const Bytes block = round_up(size, alignment);
  for (Bytes asked = pinned_size(size, room); asked >= block + padding_; asked /= 2) {
    std::shared_ptr<std::byte> memory = source_->pin(asked);
    if (!memory) continue;
    const Bytes address = os::address_of(memory.get());
    const Bytes skipped = round_up(address, alignment) - address;
    if (skipped > 0) padding_ = alignment;
    // The first misaligned slab may be too short. No work has touched it, so it can simply go.
    if (asked < block + padding_) {
      memory.reset();
      return pin_slab(size, room);
    }
    const os::Span usable{memory.get() + skipped, round_down(asked - skipped, alignment)};
    return {.memory = std::move(memory), .size = asked, .usable = usable};
  }
  return {};
}

PinnedPool::Slab PinnedPool::make_slab(Bytes size, Bytes room) {
  if (Slab slab = pin_slab(size, room); slab.memory) return slab;
  const Bytes pinned = held() - pageable();
  if (pinned_size(size, room) > 0 && pinned >= std::max(options_.least_ring, 4 * size)) {
    cap_ = held();
    return {};
  }
  // The last bit under a large cap is not worth copies that make the host wait.
  if (source_ && pinned >= std::max(options_.least_ring, kRemnantsInPool * room)) return {};
  const Bytes block = round_up(size, options_.alignment);
  // Where the cap ends within a page, the rest of that page is neither counted nor handed out.
  const Bytes length =
      std::min(pageable_slab_size(block, std::min(options_.largest_slab, room)), room);
  std::shared_ptr<std::byte> memory = map_pageable(length);
  const os::Span usable{memory.get(), length};
  return {.memory = std::move(memory),
          .size = length,
          .usable = usable,
          .fallback = source_ != nullptr};
}

void PinnedPool::give_back(std::vector<SlabPtr> slabs) {
  try {
    if (!slabs.empty() && options_.before_free) options_.before_free();
  } catch (...) {
    const std::lock_guard lock(mutex_);
    for (const SlabPtr& slab : slabs) attach(slab);
    throw;
  }
  for (SlabPtr& slab : slabs) {
    const Bytes size = slab->size;
    const bool fallback = slab->fallback;
    slab.reset();
    const std::lock_guard lock(mutex_);
    held_ -= size;
    if (fallback) pageable_ -= size;
  }
}

std::vector<std::pair<PinnedPool::Ticket, CompletionPtr>> PinnedPool::pending(
    Completions events) const {
  std::vector<std::pair<Ticket, CompletionPtr>> found;
  const std::lock_guard lock(mutex_);
  for (const auto& [ticket, batch] : pending_) {
    if (batch.among(events)) found.emplace_back(ticket, batch.event);
  }
  return found;
}

void PinnedPool::forget_events() {
  for (const auto& [ticket, event] : pending(Completions::kAll)) retire(ticket);
}

void PinnedPool::poll(Completions events) {
  for (const auto& [ticket, event] : pending(events)) {
    try {
      if (event->done()) retire(ticket);
    } catch (...) {
      // Reported once, or one broken event would stop the pool from ever growing.
      const std::lock_guard lock(mutex_);
      const auto batch = pending_.find(ticket);
      if (batch == pending_.end() || !std::exchange(batch->second.poll_failed, true)) throw;
    }
  }
}

bool PinnedPool::wait_for_oldest(Bytes size, Completions events) {
  std::unique_lock lock(mutex_);
  const auto oldest =
      std::ranges::find_if(pending_, [&](const auto& entry) { return entry.second.among(events); });
  if (oldest == pending_.end() || size > cap() - in_use_) return false;
  const Ticket ticket = oldest->first;
  const CompletionPtr event = oldest->second.event;
  lock.unlock();
  try {
    event->wait();
  } catch (...) {
    // To the back of the queue, so that the next request waits for the others first.
    const std::lock_guard again(mutex_);
    if (auto batch = pending_.extract(ticket)) {
      batch.key() = tickets_.at(event.get()) = next_ticket_++;
      pending_.insert(std::move(batch));
    }
    throw;
  }
  retire(ticket);
  return true;
}

// The caller holds the event, so it does not die under the lock.
void PinnedPool::retire(Ticket ticket) {
  const std::lock_guard lock(mutex_);
  const auto batch = pending_.extract(ticket);
  if (!batch) return;
  tickets_.erase(batch.mapped().event.get());
  for (const std::byte* data : batch.mapped().blocks) merge_and_list(blocks_.find(data));
}

std::string PinnedPool::refusal(Bytes size) const {
  const std::lock_guard lock(mutex_);
  const char* advice = "Release some blocks, or raise the maximum.";
  if (size > cap()) advice = "Raise the maximum.";
  if (size <= cap() - held_) advice = "The system refused the memory; free some RAM.";
  return "ebbtide: the pinned host pool has no room. Requested: " + exactly(size) +
         ". Held: " + exactly(held_) + ", with " + format_size(in_use_) +
         " in use. Maximum: " + exactly(cap()) + ". " + advice;
}

std::optional<os::Span> PinnedPool::take(Bytes size) {
  // Fallback blocks sort last, and copy more slowly, so they are the second choice.
  auto fit = free_.lower_bound({false, size, 0, nullptr});
  if (fit == free_.end() || std::get<bool>(*fit)) fit = free_.lower_bound({true, size, 0, nullptr});
  if (fit == free_.end()) return std::nullopt;

  Block& block = blocks_.at(std::get<const std::byte*>(*fit));
  unlist(block);
  if (const Bytes taken = round_up(size, options_.alignment); taken < block.span.size) {
    const os::Span rest = block.span.part(taken, block.span.size - taken);
    list(blocks_[rest.data] = {.slab = block.slab, .span = rest});
    block.span.size = taken;
  }
  block.state = State::kInUse;
  in_use_ += block.span.size;
  return block.span.part(0, size);
}

// The idle slabs that must go before a new one is made. Nothing if even all would not do.
std::optional<std::vector<PinnedPool::SlabPtr>> PinnedPool::make_room(Bytes size) {
  const Bytes room = cap() - held_;
  if (size > room + idle_bytes_) return std::nullopt;
  if (pinned_size(size, room) > 0) return std::vector<SlabPtr>();
  std::vector<SlabPtr> slabs =
      detach_idle(std::max(size, pinned_size(size, room + idle_bytes_)) - room);
  // A pageable slab fits one size, so each longest step so far would add a whole set of them. A
  // request of a new size replaces one instead. Known sizes do not, so that repeated steps settle.
  if (!source_ && !idle_.empty() && size > idle_.rbegin()->second->largest_so_far) {
    slabs.push_back(detach(idle_.rbegin()->second));
  }
  return slabs;
}

// The smallest ones, until they come to `size`. They count as held until they are given back.
std::vector<PinnedPool::SlabPtr> PinnedPool::detach_idle(Bytes size) {
  std::vector<SlabPtr> slabs;
  for (Bytes found = 0; found < size; found += slabs.back()->size) {
    slabs.push_back(detach(idle_.begin()->second));
  }
  return slabs;
}

PinnedPool::SlabPtr PinnedPool::detach(SlabPtr idle) {
  unlist(blocks_.extract(idle->usable.data).mapped());
  return idle;
}

void PinnedPool::attach(const SlabPtr& slab) {
  list(blocks_[slab->usable.data] = {.slab = slab, .span = slab->usable});
}

PinnedPool::Blocks::iterator PinnedPool::block_in_use(const std::byte* data) {
  const auto block = blocks_.find(data);
  if (block == blocks_.end() || block->second.state != State::kInUse) {
    throw std::logic_error(
        "ebbtide: this block was released already, or did not come from this pool.");
  }
  return block;
}

void PinnedPool::merge_and_list(Blocks::iterator block) {
  const auto joins = [&](Blocks::iterator other) {
    return other->second.state == State::kFree && other->second.slab == block->second.slab;
  };
  if (const auto next = std::next(block); next != blocks_.end() && joins(next)) {
    unlist(next->second);
    block->second.span.size += next->second.span.size;
    blocks_.erase(next);
  }
  if (block != blocks_.begin() && joins(std::prev(block))) {
    const auto previous = std::prev(block);
    unlist(previous->second);
    previous->second.span.size += block->second.span.size;
    blocks_.erase(std::exchange(block, previous));
  }
  block->second.state = State::kFree;
  list(block->second);
}

void PinnedPool::list(const Block& block) {
  const Slab& slab = *block.slab;
  free_.emplace(slab.fallback, block.span.size, slab.serial, block.span.data);
  if (block.span.size < slab.usable.size) return;
  idle_.emplace(std::pair(slab.size, slab.serial), block.slab);
  idle_bytes_ += slab.size;
}

void PinnedPool::unlist(const Block& block) {
  const Slab& slab = *block.slab;
  free_.erase({slab.fallback, block.span.size, slab.serial, block.span.data});
  if (idle_.erase({slab.size, slab.serial}) > 0) idle_bytes_ -= slab.size;
}

// 0 if nothing can be pinned within `room`.
Bytes PinnedPool::pinned_size(Bytes size, Bytes room) const {
  if (!source_) return 0;
  const Bytes early = room > cap() / 2 ? options_.largest_early_slab : kUnlimited;
  const Bytes slab = pinned_slab_size(round_up(size, options_.alignment), padding_,
                                      std::min({options_.largest_slab, early, room}));
  return slab <= room ? slab : 0;
}

}  // namespace ebbtide
