#pragma once

#include "plan/link_reservation.h"
#include "plan/replays.h"

namespace ebbtide {

// Chooses gaps to spend dropped.
class DropPlanner {
 public:
  // All three must outlive it.
  DropPlanner(const Trace& trace, const TraceIndex& index, const Replays& replays);

  struct Style {
    // The most that one position rebuilds. Dropping a whole chain frees nothing for long, since
    // its last link asks for all the others; this is what leaves checkpoints in it.
    Bytes burst = kUnlimited;
    // 0 takes the cheapest bytes first. Towards 1, it counts for how long they stay away.
    double patience = 0;
    // Whether to drop only what waits across the step's peak for an operator, as checkpointing
    // does. Other drops are cheap, but bring their dropped inputs back early and for good.
    bool only_saved = false;
  };
  // The cheapest drops that it finds to bring demand down to `target`, or as near as they can.
  // It counts on the swaps in `reservation`, and leaves their gaps alone.
  std::vector<Drop> choose(Bytes target, const Style& style,
                           const LinkReservation& reservation = {}) const;

  // For each of the trace's gaps, the seconds a byte that dropping it costs, or infinity.
  const std::vector<double>& prices() const { return prices_; }

  // Every drop that can be rebuilt.
  std::vector<Drop> options() const;

 private:
  class Draft;
  struct Candidate {
    int gap = 0;
    SlotIndex slot = 0;
    OpIndex from = 0;
    OpIndex to = 0;
    double price = 0;  // seconds a byte
    bool ends_in_use = true;
    std::vector<SlotIndex> inputs{};
  };

  const Trace& trace_;
  const TraceIndex& index_;
  const Replays& replays_;
  const OpIndex peak_;
  std::vector<double> prices_;
  std::vector<Candidate> candidates_;         // ordered by their start
  std::vector<std::vector<int>> of_slot_;     // each slot's own candidates, in order
  std::vector<std::vector<int>> dependents_;  // the candidates that each slot is an input of
};

}  // namespace ebbtide
