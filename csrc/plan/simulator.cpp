#include "plan/simulator.h"

#include <algorithm>
#include <deque>

#include "plan/lower_tiers.h"

namespace ebbtide {
namespace {

class Simulation {
 public:
  Simulation(const Trace& trace, const TraceIndex& index, std::span<const Swap> swaps,
             const Limits& limits)
      : trace_(trace),
        index_(index),
        limit_(limits.memory),
        machine_(limits.machine),
        tracks_copies_(limits.has_disk_behind_host() || machine_.steady()),
        below_(trace, limits, std::ranges::any_of(swaps, &Swap::to_disk)),
        slots_(trace.slots.size()),
        outs_(trace.size() + 1),
        deaths_(trace.size() + 1),
        stalls_(trace.size()) {
    for (const Swap& swap : swaps) {
      outs_[swap.out_at].push_back(&swap);
      if (swap.needed_at != kAfterStep) loads_.push_back(swap);
      // The step before left it swapped out.
      if (swap.out_at == 0 && trace.slots[swap.slot].survives()) {
        slots_[swap.slot] = {.place = Place::kOut};
        below_.preload(swap.slot, swap.to_disk);
        out_ += trace.slots[swap.slot].size();
      }
    }
    std::ranges::stable_sort(loads_, {}, &Swap::needed_at);
    for (SlotIndex slot = 0; slot < std::ssize(trace.slots); ++slot) {
      if (!trace.slots[slot].survives()) deaths_[trace.slots[slot].end].push_back(slot);
    }
  }

  Prediction run() {
    play();
    // Writes that outlast a step delay the next one.
    if (!leaving_.empty() || (tracks_copies_ && leaves_new_copies())) play();
    return result_;
  }

  const std::vector<Seconds>& stalls() const { return stalls_; }

 private:
  enum class Place { kResident, kLeaving, kOut };
  struct State {
    Place place = Place::kResident;
    Seconds ready = 0;  // when its last transfer ends
  };

  void play() {
    const Seconds start = time_;
    result_ = {};
    next_load_ = 0;
    for (OpIndex op = 0; op < trace_.size(); ++op) {
      const Seconds before = result_.stall;
      pass(op);
      execute(op);
      stalls_[op] = result_.stall - before;
    }
    pass(trace_.size());
    result_.seconds = time_ - start;
    result_.disk_written = below_.take_disk_written();
    result_.disk_read = below_.take_disk_read();
    result_.host_peak = below_.host_peak();
    for (SlotIndex slot = 0; slot < std::ssize(slots_); ++slot) {
      if (!trace_.slots[slot].carried()) forget(slot);
    }
    reap();
  }

  // Whether the next step finds copies that this one did not, or finds them in another tier.
  bool leaves_new_copies() const {
    for (SlotIndex slot = 0; slot < std::ssize(slots_); ++slot) {
      if (slots_[slot].place == Place::kResident && below_.has_copy(slot)) return true;
    }
    return result_.disk_written > 0;
  }

  void forget(SlotIndex slot) {
    if (slots_[slot].place == Place::kOut) out_ -= size(slot);
    slots_[slot] = {};
    below_.discard(slot);
  }

  void pay_for_transfer(Bytes size) {
    time_ += machine_.cost(size);
    result_.interference_seconds += machine_.cost(size);
  }

  Bytes size(SlotIndex slot) const { return trace_.slots[slot].size(); }
  bool fits(OpIndex op, Bytes more) const { return index_.demand[op] - out_ + more <= limit_; }

  void pass(OpIndex position) {
    for (const SlotIndex slot : deaths_[position]) forget(slot);
    for (const Swap* swap : outs_[position]) {
      const SlotIndex slot = swap->slot;
      State& state = slots_[slot];
      if (state.place != Place::kResident || trace_.slots[slot].end <= position) continue;
      const Bytes written = below_.has_copy(slot) ? 0 : size(slot);
      state = {.place = Place::kLeaving, .ready = below_.store(slot, swap->to_disk, time_)};
      pay_for_transfer(written);
      leaving_.push_back(slot);
      result_.swapped_out += size(slot);
      result_.written += written;
    }
  }

  void execute(OpIndex op) {
    reap();
    const std::vector<Use>& uses = trace_.ops[op].uses;
    for (const Use& use : uses) {
      State& state = slots_[use.slot];
      if (state.place == Place::kLeaving) forget(use.slot);  // the write is withdrawn
      if (state.place == Place::kOut) {
        make_room(op, size(use.slot));
        load(use.slot);
      }
    }
    prefetch(op);
    for (const Use& use : uses) {
      wait_until(slots_[use.slot].ready);
      if (use.writes) below_.discard(use.slot);
    }
    make_room(op, 0);
    result_.peak = std::max(result_.peak, index_.demand[op] - out_);
    time_ += trace_.ops[op].seconds;
  }

  void prefetch(OpIndex op) {
    for (; next_load_ < loads_.size(); ++next_load_) {
      const Swap& swap = loads_[next_load_];
      if (swap.needed_at <= op) continue;
      if (swap.in_at > op) return;
      if (slots_[swap.slot].place == Place::kLeaving) return;
      if (slots_[swap.slot].place == Place::kResident) continue;
      if (!fits(op, size(swap.slot))) return;
      load(swap.slot);
    }
  }

  void load(SlotIndex slot) {
    slots_[slot].place = Place::kResident;
    slots_[slot].ready = below_.load(slot, time_);
    pay_for_transfer(size(slot));
    out_ -= size(slot);
    result_.swapped_in += size(slot);
  }

  void make_room(OpIndex op, Bytes more) {
    while (!fits(op, more) && !leaving_.empty()) {
      wait_until(slots_[leaving_.front()].ready);
      reap();
    }
  }

  void reap() {
    for (; !leaving_.empty(); leaving_.pop_front()) {
      State& state = slots_[leaving_.front()];
      if (state.place != Place::kLeaving) continue;
      if (state.ready > time_) return;
      state.place = Place::kOut;
      out_ += size(leaving_.front());
    }
  }

  void wait_until(Seconds time) {
    result_.stall += std::max(time - time_, 0.0);
    time_ = std::max(time, time_);
  }

  const Trace& trace_;
  const TraceIndex& index_;
  const Bytes limit_;
  const Machine& machine_;
  const bool tracks_copies_;  // from step to step
  LowerTiers below_;
  std::vector<State> slots_;
  std::vector<std::vector<const Swap*>> outs_;
  std::vector<std::vector<SlotIndex>> deaths_;
  std::vector<Seconds> stalls_;
  std::vector<Swap> loads_;
  std::size_t next_load_ = 0;
  std::deque<SlotIndex> leaving_;
  Bytes out_ = 0;
  Seconds time_ = 0;
  Prediction result_;
};

}  // namespace

Prediction simulate(const Folded& step, std::span<const Swap> swaps, const Limits& limits) {
  Prediction outcome = Simulation(step.trace, step.index, swaps, limits).run();
  outcome.replay = step.replay_seconds;
  outcome.recomputed = step.recomputed;
  return outcome;
}

std::vector<Seconds> simulate_stalls(const Folded& step, std::span<const Swap> swaps,
                                     const Limits& limits) {
  Simulation simulation(step.trace, step.index, swaps, limits);
  simulation.run();
  return simulation.stalls();
}

}  // namespace ebbtide
