#pragma once

#include <set>

#include "runtime/budget.h"
#include "runtime/residency.h"
#include "runtime/schedule.h"

namespace ebbtide {

// Decides what moves now. It follows the schedule where that fits, and enforces the limit whatever
// the schedule says. Not thread-safe: the runtime's lock covers it.
class Mover {
 public:
  Mover(Residency& residency, Schedule& schedule, const Budget& budget)
      : residency_(residency), schedule_(schedule), budget_(budget) {}

  // Evicts and waits until `size` more bytes fit. Returns false, having evicted nothing in vain,
  // if what cannot move leaves no room. Throws if a write fails.
  [[nodiscard]] bool make_room(Bytes size);
  // Evicts all that can move, and waits.
  void evict_all() noexcept;
  // Starts evictions until `room` is left under the limit, and does not wait.
  void relieve(Bytes room);

  // At the start of a step, and when storages have changed roles.
  void reconsider_loads();
  void start_planned_evictions();
  // Starts the loads that are due and fit. Once a step has needed a rescue, the plan is no guide,
  // so it also keeps some room free ahead of need.
  void look_ahead();
  void end_step() { rescued_ = false; }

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
  struct Victim {
    Storage* storage;
    std::int64_t distance;  // in operators, to its next use or a guess at it
  };

  Bytes excess(Bytes size) const;
  std::vector<Victim> victims() const;
  void evict(const std::vector<Victim>& victims, Bytes size, Reason reason,
             std::int64_t nearest = -1);
  void expect_load(const Storage& storage);
  bool try_load(const Load& load, Storage& storage);

  Residency& residency_;
  Schedule& schedule_;
  const Budget& budget_;
  std::set<Load> loads_;  // may hold storages that have come back or died since
  bool rescued_ = false;
};

}  // namespace ebbtide
