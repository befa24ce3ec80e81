#pragma once

#include <atomic>
#include <functional>
#include <map>
#include <mutex>
#include <optional>
#include <set>
#include <tuple>
#include <unordered_map>
#include <vector>

#include "backends/device/host/slab_source.h"
#include "base/completion.h"
#include "os/os.h"

namespace ebbtide {

struct PoolOptions {
  Bytes cap = 0;
  Bytes largest_slab = 2 * kGiB;  // a larger request gets a slab of its own
  Bytes alignment = 512;          // a power of two, up to a page
  // The largest while over half of the cap is left. Its waste then matters less than the time that
  // a larger one takes to pin.
  Bytes largest_early_slab = kUnlimited;
  // Once this much is pinned, a refusal to pin more lowers the cap, and adds no pageable slab.
  Bytes least_ring = kUnlimited;
  // Called before slabs are given back, in the destructor too. It may not acquire or trim.
  std::function<void()> before_free{};
};

// Host memory for copies to and from a device: best-fit blocks that split and merge within slabs.
// Thread-safe. Calls take O(log n), except that a request which no free block serves polls each
// pending event once. An event's error reaches the caller, and its blocks stay pending.
class PinnedPool {
 public:
  // With no source the memory is pageable. So is a slab that the source refuses, or for which no
  // power of two fits under the cap.
  PinnedPool(PoolOptions options, std::shared_ptr<SlabSource> source);
  // It drains first.
  ~PinnedPool();

  // A block has the size asked for, and may be accessed up to the next multiple of the alignment.
  enum class Completions { kAll, kNotForeign };  // that a call may poll or wait for
  // Never waits for an event.
  std::optional<os::Span> try_acquire(Bytes size, Completions events = Completions::kAll);
  // Waits for pending blocks, or else throws BudgetError.
  os::Span acquire(Bytes size, Completions events = Completions::kAll);
  // Frees the pending blocks whose events have passed.
  void poll(Completions events = Completions::kAll);
  // Waits for every pending block.
  void drain() noexcept;
  // Frees every pending block, and calls no event. The device must be idle.
  void forget_events();
  // The block is reused only after the event. Throws std::logic_error unless it is in use.
  void release(const std::byte* data, CompletionPtr event = nullptr);
  // Keeps the memory of a block in use valid, even once the pool has given its slab back.
  std::shared_ptr<std::byte> keep_alive(const std::byte* data);
  // Gives back the slabs that have no block in use or pending.
  void trim();

  // Pins one more slab of that size, a power of two. False if the cap or the source refuses.
  bool grow(Bytes size);

  Bytes cap() const { return cap_; }
  void raise_cap(Bytes cap) { cap_ = std::max(cap, cap_.load()); }
  Bytes held() const;
  Bytes in_use() const;                         // acquired and not released, with padding
  Bytes pageable() const;                       // held but not pinned, although there is a source
  bool is_pinned(const std::byte* data) const;  // of a block in use
  std::int64_t system_allocations() const;

 private:
  struct Slab {
    std::shared_ptr<std::byte> memory;
    Bytes size = 0;  // what counts against the cap
    os::Span usable{};
    bool fallback = false;
    Bytes largest_so_far = 0;  // of the requests that had needed a slab, when this was made
    std::int64_t serial = 0;   // breaks ties, so that placement does not depend on addresses
  };
  using SlabPtr = std::shared_ptr<const Slab>;

  enum class State { kFree, kInUse, kPending };
  struct Block {
    SlabPtr slab;
    os::Span span;
    State state = State::kFree;
  };
  using Blocks = std::map<const std::byte*, Block>;
  using FreeKey = std::tuple<bool, Bytes, std::int64_t, const std::byte*>;

  // The blocks that wait for one event. An event may be recorded again, so a batch takes a new
  // ticket whenever a block joins it, and an answer about an old ticket frees nothing.
  struct Batch {
    CompletionPtr event;
    std::vector<const std::byte*> blocks;
    bool poll_failed = false;

    bool among(Completions events) const {
      return events == Completions::kAll || !event->foreign();
    }
  };
  using Ticket = std::int64_t;

  // These are called without mutex_.
  std::optional<os::Span> take_or_grow(Bytes size);
  Slab pin_slab(Bytes size, Bytes room);
  Slab make_slab(Bytes size, Bytes room);
  void give_back(std::vector<SlabPtr> slabs);
  std::vector<std::pair<Ticket, CompletionPtr>> pending(Completions events) const;
  bool wait_for_oldest(Bytes size, Completions events);
  void retire(Ticket ticket);
  std::string refusal(Bytes size) const;

  // These are called with it.
  std::optional<os::Span> take(Bytes size);
  std::optional<std::vector<SlabPtr>> make_room(Bytes size);
  std::vector<SlabPtr> detach_idle(Bytes size);
  SlabPtr detach(SlabPtr idle);
  void add(Slab slab, Bytes asked);
  void attach(const SlabPtr& slab);
  Blocks::iterator block_in_use(const std::byte* data);
  void merge_and_list(Blocks::iterator block);
  void list(const Block& block);
  void unlist(const Block& block);
  Bytes pinned_size(Bytes size, Bytes room) const;

  const PoolOptions options_;
  const std::shared_ptr<SlabSource> source_;
  std::atomic<Bytes> cap_ = options_.cap;

  // Held while slabs come and go, and taken before mutex_.
  std::mutex slab_mutex_;
  Bytes padding_ = 0;  // allowed for in each pinned slab, once the source has misaligned one

  // No event, source or callback is called or destroyed under this.
  mutable std::mutex mutex_;
  Blocks blocks_;
  std::set<FreeKey> free_;
  std::map<std::pair<Bytes, std::int64_t>, SlabPtr> idle_;  // by size
  std::map<Ticket, Batch> pending_;
  std::unordered_map<const Completion*, Ticket> tickets_;
  Ticket next_ticket_ = 0;
  Bytes largest_so_far_ = 0;
  Bytes held_ = 0;
  Bytes idle_bytes_ = 0;
  Bytes in_use_ = 0;
  Bytes pageable_ = 0;
  std::int64_t system_allocations_ = 0;
};

}  // namespace ebbtide
