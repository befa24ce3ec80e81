#pragma once

#include <optional>

#include "engine/steps/loop_residents.h"
#include "engine/steps/plan_cache.h"
#include "trace/matcher.h"
#include "trace/recorder.h"

namespace ebbtide {

// Records each step, finds the known step and the plan that fit it, and says what the plan wants at
// this point. All of it is advice: it moves nothing and knows no storage's state.
class StepTracker {
 public:
  struct NextUse {
    OpIndex distance = 0;  // in operators
    bool in_this_step = false;
    bool opens_next_step = false;  // so soon that its load should start in this one
    OpIndex position = 0;          // these two hold only in those two cases
    OpIndex load_at = 0;
    bool planned = false;  // whether the plan swaps the gap that leads to it
  };
  struct Eviction {
    StorageId storage;
    bool drop;
    bool to_disk;
    OpIndex lasts;  // in operators, or kAfterStep
  };

  explicit StepTracker(Planning planning) : plan_cache_(planning) {}

  Recorder& recorder() { return recorder_; }
  PlanCache& plan_cache() { return plan_cache_; }

  // `live` holds the storages that the step starts with.
  void start_step(std::vector<StorageFacts> live);
  // `interference_seconds` is the time that transfers took from its operators. `in_loop` is given
  // for an inferred step.
  void end_step(const Limits& limits, Seconds interference_seconds,
                const LoopResidents::IsResident& in_loop = nullptr);
  // The step has begun a graph, so no inferred step is a guide to it, however alike they begin.
  // Returns whether it now follows another.
  bool note_training();
  // The budget has changed by that much.
  void add_memory(Bytes size);
  // The number of operators in a pass, if the step follows an inferred one, or else 0.
  OpIndex loop_length() const {
    return known_ != nullptr && known_->inferred ? known_->trace.size() : 0;
  }
  bool trains() const { return trains_; }

  // Returns whether storages may have changed roles, beyond this operator's own.
  bool begin_op(std::string_view name, Hash kind, std::span<const StorageId> arguments);
  void end_op(std::span<const StorageFacts> results);
  void forget(StorageId storage);
  // Takes up a plan that is ready within `patience`. Returns whether there was a new one.
  bool take_up_plan(Seconds patience = 0);

  // Whether the step in progress, or else the next, has a known one to follow.
  bool replaying() const { return !plan_cache_.empty() && on_track_; }
  // Whether every operator so far was the one expected.
  bool on_track() const { return known_ != nullptr && on_track_; }
  const CompiledPlan* compiled() const { return compiled_.get(); }
  bool awaits_plan() const { return awaited_ != nullptr; }
  // The next operator to run, or the running one.
  OpIndex position() const;
  // What the plan evicts now, or with `overdue`, all that it wants away at this point.
  std::vector<Eviction> due_out(bool overdue) const;
  std::optional<NextUse> next_use(StorageId storage, Bytes size) const;
  // How much more than now the operators before `position` need at their peak.
  Bytes growth_until(OpIndex position) const;

 private:
  const TraceIndex& index() const { return compiled_ ? compiled_->step.index : known_->index; }
  void follow(KnownStep* known);
  bool switch_to_better_match();
  void catch_up(OpIndex count);
  void note_size(SlotIndex slot, Bytes size);

  Recorder recorder_;
  PlanCache plan_cache_;
  LoopResidents loop_residents_;
  std::vector<StorageFacts> carried_;
  KnownStep* known_ = nullptr;
  std::optional<Matcher> matcher_;
  std::shared_ptr<const CompiledPlan> compiled_;
  std::shared_ptr<FuturePlan> awaited_;
  Scaling::Estimate estimate_;
  int sizes_seen_ = 0;
  int notch_ = 0;
  std::optional<OpIndex> running_;
  bool matched_ = true;  // the last operator, or the start of the step
  bool on_track_ = true;
  bool trains_ = false;
};

}  // namespace ebbtide
