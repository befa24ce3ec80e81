#pragma once

#include <list>
#include <optional>

#include "plan/plan.h"
#include "trace/matcher.h"
#include "trace/recorder.h"

namespace ebbtide {

// Records each step, keeps a plan for the last few kinds of step, and says what the plan wants at
// this point of the live one. All of it is advice: it moves nothing and knows no storage's state.
class Schedule {
 public:
  struct NextUse {
    OpIndex distance = 0;  // in operators
    bool in_this_step = false;
    OpIndex position = 0;  // these two hold only in this step
    OpIndex load_at = 0;
    bool planned = false;  // whether the plan swaps the gap that leads to it
  };

  Recorder& recorder() { return recorder_; }

  // `live` holds the storages that the step starts with.
  void start_step(std::vector<StorageFacts> live);
  // Returns whether it built a plan. `limit` is on resident storages.
  bool end_step(Bytes limit, const Machine& machine);

  // Returns whether storages may have changed roles, beyond this operator's own.
  bool begin_op(std::string_view name, Hash kind, std::span<const StorageId> arguments);
  void end_op(std::span<const StorageId> results);
  void forget(StorageId storage);

  // Whether the step in progress, or else the next, has a known one to follow.
  bool replaying() const { return !all_known_.empty() && on_track_; }
  // Whether every operator so far was the one expected.
  bool on_track() const { return known_ != nullptr && on_track_; }
  // The next operator to run, or the running one.
  OpIndex position() const;
  // What the plan swaps out now.
  std::vector<StorageId> due_out() const;
  std::optional<NextUse> next_use(StorageId storage, Bytes size) const;
  // How much more than now the operators before `position` need at their peak.
  Bytes growth_until(OpIndex position) const;

 private:
  struct Known {
    explicit Known(Trace recorded) : trace(std::move(recorded)), index(trace) {}

    Trace trace;
    TraceIndex index;
    Plan plan;
    std::vector<std::vector<const Swap*>> by_slot;
    std::vector<std::vector<SlotIndex>> out_at;
    int sightings = 1;
    Hash successor = 0;
  };

  Known* find(Hash structure);
  bool still_good(const Known& known, const Trace& trace, Bytes limit) const;
  void make_plan(Known& known, Bytes limit);
  void follow(Known* known);
  bool switch_to_better_match();

  Recorder recorder_;
  std::list<Known> all_known_;  // most recently seen first
  Machine machine_;
  std::vector<StorageFacts> carried_;
  Known* known_ = nullptr;
  std::optional<Matcher> matcher_;
  std::optional<OpIndex> running_;
  bool matched_ = true;  // the last operator, or the start of the step
  bool on_track_ = true;
};

}  // namespace ebbtide
