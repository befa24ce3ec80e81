#pragma once

#include <set>

#include "engine/backend.h"
#include "engine/budget.h"
#include "engine/program.h"
#include "engine/victims.h"

namespace ebbtide {

// Decides which storages are evicted and prefetched now. It follows the plan where that fits, and
// enforces the limit whatever the plan says. Plans, hints and the watchdog only send it requests.
// Not thread-safe: the engine's lock covers it.
class Evictor {
 public:
  Evictor(Backend& backend, StorageTable& storages, StepTracker& tracker, const Budget& budget,
          Tier& tier, StepTimeline& timeline, Clock clock)
      : backend_(backend),
        storages_(storages),
        tracker_(tracker),
        budget_(budget),
        tier_(tier),
        timeline_(timeline),
        now_(clock) {}

  // Evicts and waits until `size` more bytes fit. Returns false, having evicted nothing in vain,
  // if what cannot move leaves no room. Throws if a write fails.
  [[nodiscard]] bool make_room(Bytes size) {
    return try_make_room(size, std::nullopt) == Room::kMade;
  }
  // The same, but after `patience` it leaves the rest of the wait to another call.
  enum class Room { kMade, kComing, kNone };
  Room try_make_room(Bytes size, std::optional<Seconds> patience);
  // Evictions pass over a storage with an external view, which leaves in a pause of the program.
  bool awaits_pause() const { return !passed_over_.empty(); }
  // Evicts those, and waits for them. Returns whether any left. Throws if a write fails.
  bool evict_in_pause(const Pause& pause);
  // Idle storages that can be neither dropped nor, for want of disk space, swapped.
  Bytes stranded() const;
  // By how much the limit is too low for `size` more bytes, once all that can move is evicted.
  Bytes shortfall(Bytes size) const { return excess(size) - victims().total(); }
  // Evicts `size` bytes, or all that can move, whatever the limit. It waits for them, and returns
  // what went wrong, if anything. It spares storages that are larger than `largest`.
  std::exception_ptr shed(Bytes size, Bytes largest = kUnlimited) noexcept;
  // Frees about `size` bytes in the way that waits least: from writes under way, if there are any.
  void free_some(Bytes size) noexcept;
  void evict_all() noexcept { shed(storages_.resident()); }
  void push_out(bool drop);  // see Engine
  // Starts evictions until `room` is left under the limit, and does not wait.
  void relieve(Bytes room);

  // At the start of a step, and when storages have changed roles.
  void reconsider_loads();
  // Takes up a new plan, if one is ready within `patience`, and starts the evictions that are due.
  void follow_plan(Seconds patience = 0);
  // After transfers were withdrawn: starts those of the plan again.
  void resume_plan() { start_evictions(true); }
  // Starts the loads that are due and fit. Once a step has needed a rescue, the plan is no guide,
  // so it also keeps some room free ahead of need.
  void look_ahead();

  // For hints. Throws NoRoom or SpillError. `pack` is as in Tier::Destination.
  void swap_out_for_hint(Storage& storage, Bytes pack, Reason reason = Reason::kHint);
  // Starts its load, unless that fails, or it is `bound` by the limit and does not fit.
  void prefetch_for_hint(Storage& storage, bool bound) noexcept;
  bool will_load(const Storage& storage) const;

  void end_step() { rescued_ = waited_for_plan_ = false; }

 private:
  struct Load {
    OpIndex needed_at;
    StorageId storage;
    OpIndex start_at;
    bool planned;

    bool operator<(const Load& other) const {
      return std::pair(needed_at, storage) < std::pair(other.needed_at, other.storage);
    }
  };

  Bytes excess(Bytes size) const;
  Bytes batch() const;
  bool is_due(const Load& first, OpIndex here) const;
  Victims victims(std::int64_t nearest = -1) const { return {storages_, tracker_, tier_, nearest}; }
  void evict(Victims victims, Bytes size, Reason reason);
  void evict_ahead(Bytes size, std::int64_t nearest);
  bool try_evict(Storage& storage, bool drop, Reason reason, bool to_disk = false);
  bool try_swap_out(Storage& storage, Reason reason, bool to_disk);
  void start_evictions(bool overdue);
  bool would_pin_in_vain(const Storage& storage);
  // Returns the use that it will be loaded for, if any.
  std::optional<StepTracker::NextUse> expect_load(const Storage& storage);
  Bytes room_needed(const Load& load, const Storage& storage) const;
  void start_idle_loads();
  bool try_load(const Load& load, Storage& storage);

  Backend& backend_;
  StorageTable& storages_;
  StepTracker& tracker_;
  const Budget& budget_;
  Tier& tier_;
  StepTimeline& timeline_;
  const Clock now_;
  std::set<Load> loads_;       // may hold storages that have come back or died since
  std::set<Load> idle_loads_;  // likewise; for the next step, or from an earlier plan
  std::set<StorageId> passed_over_;
  bool rescued_ = false;
  bool waited_for_plan_ = false;  // in this step
  std::int64_t quiet_until_ = 0;  // on the table's clock
};

}  // namespace ebbtide
