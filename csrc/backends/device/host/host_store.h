#pragma once

#include <list>

#include "backends/device/device.h"
#include "backends/device/host/source_file.h"
#include "disk/traffic.h"
#include "os/frames.h"
#include "os/work_queue.h"

namespace ebbtide {

class Piece;

// The two tiers below the devices: pinned memory up to a cap, and a spill file for the rest. Bytes
// are kept in pieces, so a storage of any size passes through a small pool.
//
// Where the system pins less than the cap, the rest of the cap is pageable memory. That is filled
// before the disk and in the same way, so the pinned part serves as a ring for both.
//
// Pinned memory is reused in stream order, so the host waits only for the disk. The disk's threads
// in turn wait for the copies that they depend on.
//
// All devices of a session share one, so it has a lock of its own, which comes after an engine's.
// Every public method of a store or a piece takes it.
class HostStore : public std::enable_shared_from_this<HostStore> {
 public:
  static constexpr Bytes kLeastCap = kMiB;

  // A copy that has been queued. Those of one stream end in the order of their serial numbers.
  struct Fence {
    DeviceEventPtr event;
    std::uint64_t serial = 0;
  };

  // One device's use of the store. Read it under the lock.
  struct Client {
    explicit Client(Device& user) : device(user) {}

    Device& device;
    Bytes depended_on = 0;  // by its storages
    Bytes most_depended_on = 0;
    Bytes borrowed = 0;  // from the program's own pools
    // Its last copy each way that touched memory which is now free.
    Fence freed_filled;
    Fence freed_copied;
    std::atomic<Bytes> written = 0;  // to the disk
  };

  // `file` is null with no disk.
  HostStore(std::shared_ptr<SlabSource> pinned, Bytes cap, std::shared_ptr<SpillFile> file,
            Bytes disk_cap);

  // Hold it across calls between which no other device may take memory from the store. Never hold
  // the locks of two stores.
  [[nodiscard]] std::unique_lock<std::recursive_mutex> lock() const {
    return std::unique_lock(mutex_);
  }

  Client& join(Device& device);
  // The part of `total` that the other clients do not use now.
  Bytes left_for(const Client& client, Bytes total) const;
  // The part that a client's plan may count on: what the others have never needed, and at least an
  // equal share.
  Bytes share_for(const Client& client, Bytes total) const;

  Bytes cap() const { return cap_; }
  const SpillFile* file() const { return file_.get(); }
  Bytes largest_piece(const PinnedPool* lender = nullptr) const;
  // What passes to and from the disk or pageable memory goes through this much of the pinned
  // memory.
  Bytes staging() const { return can_spill() ? pool_.cap() / 4 : 0; }
  Bytes pageable() const;  // beside the pool
  // Whether that much more would push other pieces out of pinned memory.
  bool would_spill(Bytes size) const;
  bool has_spilled() const { return has_spilled_; }
  // Adds a slab to the pool ahead of need. False if it cannot.
  bool pin_more();
  const PinnedPool& pool() const { return pool_; }
  Traffic written() const;  // to the disk
  Traffic read() const;

  // Throws NoRoom if that much more, which storages depend on, would take the staging room.
  void admit(Bytes size) const;
  // Admits that much for pieces that are yet to be made. Withdraw it just before they are.
  void promise(Bytes size);
  void withdraw_promise(Bytes size) noexcept;
  // Throws NoRoom or SpillError. With a `lender`, the program's own pool, the piece lies there,
  // outside the cap, and never goes to disk.
  std::shared_ptr<Piece> new_piece(Client& client, Bytes size,
                                   const std::shared_ptr<PinnedPool>& lender = nullptr);
  // Pinned memory within the cap for the caller's own use, on any stream. It waits for earlier
  // copies, and throws as `new_piece` does. No copy may be using it when it is put back.
  os::Span set_aside(Bytes size);
  void put_back(os::Span host) noexcept;
  Bytes set_aside_bytes() const { return set_aside_bytes_; }
  // Gives idle pinned memory back to the system, which waits for the device.
  void trim() {
    const auto held = lock();
    pool_.trim();
  }
  // Frees the pieces that died during a job which has ended since.
  void reap();

 private:
  friend class Piece;

  struct Entry {
    Client* client = nullptr;
    Bytes size = 0;
    os::Span host{};
    std::unique_ptr<Backing> backing{};
    CompletionPtr job{};  // a write of the backing, or a read
    bool reading = false;
    bool awaited = false;  // it was read for a load that has yet to copy it
    bool dead = false;     // but its job still runs
    int dependents = 0;    // storages whose only bytes these are
    Fence filled{};
    Fence copied{};
    std::shared_ptr<PinnedPool> lender{};
    Source source{};

    void hand_over_fences();
  };
  using Place = std::list<Entry>::iterator;

  enum class For { kWrite, kPrefetch, kFetch };

  std::vector<DeviceEventPtr> copies_on_freed_memory() const;
  void await_freed_memory() const;
  void before_unmapping() const noexcept;
  void depend(Entry& entry, int change);
  os::Span acquire(Bytes size, For purpose);
  bool reclaim(For purpose);
  void spill_ahead();
  bool can_spill() const { return file_ || pool_.cap() < cap_; }
  std::unique_ptr<Backing> new_backing(const Entry& entry);
  bool start_write(Entry& entry);
  void start_read(Place place, For purpose);
  void finish_job(Place place);
  void leave_host(Place place);
  void forget(Place place) noexcept;
  std::shared_ptr<Piece> borrow(Client& client, Bytes size,
                                const std::shared_ptr<PinnedPool>& lender);
  void repay(Place place) noexcept;
  void count(Traffic& traffic, Bytes size, const std::function<void()>& work);

  mutable std::recursive_mutex mutex_;
  const Bytes cap_;

  const std::shared_ptr<SpillFile> file_;
  const Bytes disk_cap_;
  std::uint64_t last_serial_ = 0;
  std::list<Client> clients_;
  PinnedPool pool_;
  std::optional<PinnedPool> pageable_;
  PinnedIo io_;
  // With the disk full, the pool's free room may be all in small holes, and stay so. A piece that
  // must be read then passes through this ordinary memory, which lasts until its copy has ended.
  Frames overflow_;
  std::list<Entry> in_host_;  // least recently used first
  std::list<Entry> elsewhere_;
  std::list<Entry> borrowed_;
  std::atomic<Bytes> set_aside_bytes_ = 0;
  Bytes awaited_ = 0;
  Bytes depended_on_ = 0;
  Bytes promised_ = 0;
  std::atomic<bool> has_spilled_ = false;
  std::atomic<bool> any_dead_ = false;
  mutable std::mutex traffic_mutex_;
  Traffic written_;
  Traffic read_;
  // Last, so that their work ends before the rest dies.
  WorkQueue writer_{"ebbtide-out"};
  WorkQueue reader_{"ebbtide-in"};
};

// Some bytes in a HostStore: part of a large storage, or several small ones. It is filled once.
class Piece {
 public:
  Piece(std::shared_ptr<HostStore> store, HostStore::Place place)
      : store_(std::move(store)), place_(place) {}
  Piece(const Piece&) = delete;
  Piece& operator=(const Piece&) = delete;
  ~Piece() {
    const auto held = store_->lock();
    store_->forget(place_);
  }

  // It stays there when its device gets another session, and so another store.
  HostStore& store() const { return *store_; }

  // A new piece has one dependent. With none it is a spare copy, which the store may discard.
  void depend(int change) {
    const auto held = store_->lock();
    store_->depend(*place_, change);
  }
  // What it adds to the store's load by gaining a dependent.
  Bytes spare_size() const {
    const auto held = store_->lock();
    return place_->dependents == 0 ? place_->size : 0;
  }
  // Before it is filled.
  void set_source(Source source) {
    const auto held = store_->lock();
    place_->source = std::move(source);
  }
  bool borrowed() const { return place_->lender != nullptr; }
  bool lost() const {
    const auto held = store_->lock();
    return place_->host.data == nullptr && !place_->backing;
  }

  // Is called when the stream has nothing more to wait for before the copy.
  using AtStart = std::function<void()>;
  // On the out stream, which must already wait for the bytes. Returns the copy's end.
  DeviceEventPtr fill(std::byte* from, Bytes size, const AtStart& at_start = {});
  // Starts its write, so that its pinned memory is the first to be reused.
  void send_to_disk();

  // Starts its read if there is staging room. Returns whether `copy` can follow with no wait.
  bool prefetch() noexcept;
  // Waits for the disk. Throws NoRoom or SpillError.
  void fetch();
  // On the in stream, right after one of those and under the same hold of the lock. Returns the
  // copy's end.
  DeviceEventPtr copy(Bytes offset, std::byte* to, Bytes size, const AtStart& at_start = {});

 private:
  std::shared_ptr<HostStore> store_;
  HostStore::Place place_;
};

}  // namespace ebbtide
