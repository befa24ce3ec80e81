#include "engine/steps/step_tracker.h"

#include <algorithm>
#include <bit>

#include "base/log.h"
#include "plan/swaps.h"
#include "trace/timing.h"

namespace ebbtide {

void StepTracker::start_step(std::vector<StorageFacts> live) {
  carried_ = std::move(live);
  KnownStep* last = plan_cache_.empty() ? nullptr : &plan_cache_.steps().front();
  KnownStep* successor = last != nullptr ? plan_cache_.find(last->successor) : nullptr;
  follow(successor != nullptr ? successor : last);
}

void StepTracker::end_step(const Limits& limits, Seconds interference_seconds,
                           const LoopResidents::IsResident& in_loop) {
  trains_ = false;
  take_up_plan();
  Trace trace = recorder_.finish();
  const bool same = known_ != nullptr && known_->trace.structure() == trace.structure();
  const std::shared_ptr<const CompiledPlan> followed = same && !awaited_ ? compiled_ : nullptr;
  follow(nullptr);
  if (trace.ops.empty()) return;
  settle_times(trace, interference_seconds);
  if (in_loop) loop_residents_.mark(trace, limits, in_loop);
  plan_cache_.learn(std::move(trace), limits, followed.get(), /*inferred=*/in_loop != nullptr);
}

void StepTracker::add_memory(Bytes size) {
  plan_cache_.add_memory(size);
  compiled_.reset();
  awaited_ = known_ != nullptr ? plan_cache_.compiled(*known_, notch_) : nullptr;
}

bool StepTracker::note_training() {
  if (std::exchange(trains_, true) || known_ == nullptr || !known_->inferred) return false;
  follow(plan_cache_.last_trained());
  const Trace& live = recorder_.trace();
  if (known_ != nullptr && live.size() > 0) {
    on_track_ = live.size() <= known_->trace.size() &&
                known_->trace.ops[live.size() - 1].prefix == live.structure();
    if (on_track_) catch_up(live.size());
  }
  return true;
}

void StepTracker::follow(KnownStep* known) {
  known_ = known;
  matcher_.reset();
  compiled_.reset();
  awaited_.reset();
  if (known != nullptr) {
    matcher_.emplace(known->trace, known->index, carried_);
    awaited_ = plan_cache_.compiled(*known, 0);
  }
  estimate_ = {};
  sizes_seen_ = 0;
  notch_ = 0;
  running_.reset();
  matched_ = true;
  on_track_ = true;
}

bool StepTracker::take_up_plan(Seconds patience) {
  if (!awaited_) return false;
  std::shared_ptr<const CompiledPlan> compiled = awaited_->get(patience);
  if (!compiled) return false;
  compiled_ = std::move(compiled);
  awaited_.reset();
  return true;
}

// The scale is judged at the 1st, 4th, 16th... new storage, so a step changes its plan few times.
void StepTracker::note_size(SlotIndex slot, Bytes size) {
  if (!estimate_.add(known_->scaling, known_->trace, slot, size)) return;
  const auto seen = static_cast<unsigned>(++sizes_seen_);
  if (!std::has_single_bit(seen) || std::countr_zero(seen) % 2 != 0) return;
  const int notch = PlanLadder::notch_for(estimate_.scale());
  if (std::exchange(notch_, notch) == notch) return;
  log_debug("at operator ", position(), ", the step is taken to be ", std::exp(estimate_.scale()),
            " times as large as the one that it follows");
  awaited_ = plan_cache_.compiled(*known_, notch);
}

bool StepTracker::begin_op(std::string_view name, Hash kind, std::span<const StorageId> arguments) {
  recorder_.begin_op(name, kind, static_cast<int>(arguments.size()));
  if (!matcher_) return false;
  const bool switched = switch_to_better_match();
  const OpIndex expected = matcher_->cursor();
  const Op& live = recorder_.trace().ops.back();
  running_ = matcher_->match(live, arguments);
  matched_ = running_.has_value();
  on_track_ =
      on_track_ && running_ == expected && known_->trace.ops[expected].signature == live.signature;
  return switched || (running_ && *running_ != expected);
}

// Steps often begin alike and part later, as with gradient accumulation or evaluation.
bool StepTracker::switch_to_better_match() {
  const Trace& live = recorder_.trace();
  const OpIndex last = live.size() - 1;
  const auto same_so_far = [&](const KnownStep& known) {
    return !(trains_ && known.inferred) && last < known.trace.size() &&
           known.trace.ops[last].prefix == live.structure();
  };
  if (same_so_far(*known_)) return false;
  const auto better = std::ranges::find_if(plan_cache_.steps(), same_so_far);
  if (better == plan_cache_.steps().end()) return false;
  follow(&*better);
  catch_up(last);
  return true;
}

void StepTracker::catch_up(OpIndex count) {
  const Trace& live = recorder_.trace();
  if (matcher_) matcher_->catch_up(live, count);
  for (OpIndex op = 0; op < count; ++op) {
    const std::vector<Use>& ours = known_->trace.ops[op].uses;
    const std::vector<Use>& theirs = live.ops[op].uses;
    for (std::size_t i = live.ops[op].arguments; i < std::min(ours.size(), theirs.size()); ++i) {
      note_size(ours[i].slot, live.slots[theirs[i].slot].size());
    }
  }
}

void StepTracker::end_op(std::span<const StorageFacts> results) {
  if (matcher_ && running_) {
    std::vector<StorageId> ids;
    for (const StorageFacts& result : results) ids.push_back(result.id);
    matcher_->bind_results(*running_, ids);
    for (const StorageFacts& result : results) {
      if (const auto slot = matcher_->slot_of(result.id)) note_size(*slot, result.size);
    }
  }
  running_.reset();
}

void StepTracker::forget(StorageId storage) {
  if (matcher_) matcher_->forget(storage);
}

OpIndex StepTracker::position() const {
  return running_.value_or(matcher_ ? matcher_->cursor() : 0);
}

std::vector<StepTracker::Eviction> StepTracker::due_out(bool overdue) const {
  std::vector<Eviction> due;
  if (!matcher_ || !compiled_ || !matched_) return due;
  for (const CompiledPlan::Eviction& eviction : compiled_->due(position(), overdue)) {
    const OpIndex lasts = eviction.until == kAfterStep ? kAfterStep : eviction.until - position();
    due.push_back({matcher_->storage_of(eviction.slot), eviction.drop, eviction.to_disk, lasts});
  }
  return due;
}

std::optional<StepTracker::NextUse> StepTracker::next_use(StorageId storage, Bytes size) const {
  const std::optional<SlotIndex> slot = matcher_ ? matcher_->slot_of(storage) : std::nullopt;
  if (!slot) return std::nullopt;
  const Slot& role = known_->trace.slots[*slot];
  if (!role.plannable) return std::nullopt;
  const OpIndex here = position();
  const OpIndex next = index().next_use(*slot, here);
  if (next == kAfterStep) {
    const OpIndex steps_end = known_->trace.size();
    if (!role.carried() || !role.survives()) {
      return NextUse{.distance = std::max(std::min(role.end, steps_end) - here, 0)};
    }
    const OpIndex first = std::min(index().next_use(*slot, 0), steps_end);
    NextUse use{.distance = steps_end - here + first, .position = steps_end};
    use.opens_next_step = compiled_ && first < steps_end && compiled_->is_needed_at_start(*slot);
    if (use.opens_next_step) use.load_at = compiled_->next_steps_loads_at;
    return use;
  }
  NextUse use{.distance = next - here, .in_this_step = true, .position = next};
  if (compiled_) {
    const std::vector<const Swap*>& swaps = compiled_->by_slot[*slot];
    const auto swap = std::ranges::lower_bound(swaps, next, {}, &Swap::needed_at);
    use.planned = swap != swaps.end() && (*swap)->needed_at == next;
    if (use.planned) use.load_at = (*swap)->in_at;
  }
  if (!use.planned)
    use.load_at = load_position(index(), next, size, known_->plans.limits().machine);
  return use;
}

Bytes StepTracker::growth_until(OpIndex position) const {
  const OpIndex here = this->position();
  if (known_ == nullptr || here >= std::min(position, known_->trace.size())) return 0;
  const auto demand = index().demand.begin();
  return *std::max_element(demand + here, demand + position) -
         (demand[here] - index().growth[here]);
}

}  // namespace ebbtide
