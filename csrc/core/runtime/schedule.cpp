#include "runtime/schedule.h"

#include <algorithm>

#include "plan/planner.h"
#include "plan/simulator.h"
#include "runtime/log.h"

namespace ebbtide {
namespace {

constexpr std::size_t kMostKnownSteps = 8;

// A plan aims this far under the limit, so that it survives the limit's small drifts.
Bytes drift(Bytes limit) { return 2 * kMiB + std::max<Bytes>(limit, 0) / 128; }

}  // namespace

void Schedule::start_step(std::vector<StorageFacts> live) {
  carried_ = std::move(live);
  Known* last = all_known_.empty() ? nullptr : &all_known_.front();
  Known* successor = last != nullptr ? find(last->successor) : nullptr;
  follow(successor != nullptr ? successor : last);
}

bool Schedule::end_step(Bytes limit, const Machine& machine) {
  follow(nullptr);
  machine_ = machine;
  Trace trace = recorder_.finish();
  if (trace.ops.empty()) return false;
  if (!all_known_.empty()) all_known_.front().successor = trace.structure();

  const auto same = std::ranges::find(all_known_, trace.structure(),
                                      [](const Known& known) { return known.trace.structure(); });
  if (same != all_known_.end() && still_good(*same, trace, limit)) {
    all_known_.splice(all_known_.begin(), all_known_, same);
    return false;
  }
  Known& known = all_known_.emplace_front(std::move(trace));
  if (same != all_known_.end()) {
    known.sightings = same->sightings + 1;
    known.successor = same->successor;
    all_known_.erase(same);
  }
  if (all_known_.size() > kMostKnownSteps) all_known_.pop_back();
  make_plan(known, limit);
  return true;
}

bool Schedule::still_good(const Known& known, const Trace& trace, Bytes limit) const {
  const Bytes peak = std::ranges::max(TraceIndex(trace).demand);
  if (known.plan.swaps.empty()) return peak <= limit;
  // The first sighting's times are those of cold code, and its storages may have been new.
  return known.sightings > 1 && known.plan.limit <= limit &&
         limit <= known.plan.limit + 8 * drift(limit) &&
         std::abs(peak - std::ranges::max(known.index.demand)) <= drift(limit) / 2;
}

void Schedule::make_plan(Known& known, Bytes limit) {
  // A step that fits moves nothing, however narrowly it fits.
  const bool fits = std::ranges::max(known.index.demand) <= limit;
  known.plan = plan_swaps(known.trace, known.index, fits ? limit : limit - drift(limit), machine_);
  known.by_slot.resize(known.trace.slots.size());
  known.out_at.resize(known.trace.size() + 1);
  for (const Swap& swap : known.plan.swaps) {
    known.by_slot[swap.slot].push_back(&swap);
    known.out_at[swap.out_at].push_back(swap.slot);
  }
  if (debug_logging()) {
    const Prediction outcome = simulate(known.trace, known.index, known.plan, machine_);
    log_debug("plan for ", known.trace.size(), " operators that need ",
              format_size(std::ranges::max(known.index.demand)), " in ",
              format_size(known.plan.limit), ": swap out ", format_size(outcome.swapped_out),
              " at ", format_size(static_cast<Bytes>(machine_.write_speed)), "/s, read at ",
              format_size(static_cast<Bytes>(machine_.read_speed)), "/s; predicted peak ",
              format_size(outcome.peak), ", step ", outcome.seconds, " s, stalls ", outcome.stall,
              " s");
  }
}

Schedule::Known* Schedule::find(Hash structure) {
  for (Known& known : all_known_) {
    if (known.trace.structure() == structure) return &known;
  }
  return nullptr;
}

void Schedule::follow(Known* known) {
  known_ = known;
  matcher_.reset();
  if (known != nullptr) matcher_.emplace(known->trace, known->index, carried_);
  running_.reset();
  matched_ = true;
  on_track_ = true;
}

bool Schedule::begin_op(std::string_view name, Hash kind, std::span<const StorageId> arguments) {
  recorder_.begin_op(name, kind, static_cast<int>(arguments.size()));
  if (!matcher_) return false;
  const bool switched = switch_to_better_match();
  const OpIndex expected = matcher_->cursor();
  running_ = matcher_->match(recorder_.trace().ops.back().signature, arguments);
  matched_ = running_.has_value();
  on_track_ = on_track_ && running_ == expected;
  return switched || (running_ && *running_ != expected);
}

// Steps often begin alike and part later, as with gradient accumulation or evaluation.
bool Schedule::switch_to_better_match() {
  const Trace& live = recorder_.trace();
  const OpIndex last = live.size() - 1;
  const auto same_so_far = [&](const Known& known) {
    return last < known.trace.size() && known.trace.ops[last].prefix == live.structure();
  };
  if (same_so_far(*known_)) return false;
  const auto better = std::ranges::find_if(all_known_, same_so_far);
  if (better == all_known_.end()) return false;
  follow(&*better);
  if (matcher_) matcher_->catch_up(live, last);
  return true;
}

void Schedule::end_op(std::span<const StorageId> results) {
  if (matcher_ && running_) matcher_->bind_results(*running_, results);
  running_.reset();
}

void Schedule::forget(StorageId storage) {
  if (matcher_) matcher_->forget(storage);
}

OpIndex Schedule::position() const { return running_.value_or(matcher_ ? matcher_->cursor() : 0); }

std::vector<StorageId> Schedule::due_out() const {
  std::vector<StorageId> due;
  if (!matcher_ || !matched_) return due;
  for (const SlotIndex slot : known_->out_at[position()]) due.push_back(matcher_->storage_of(slot));
  return due;
}

std::optional<Schedule::NextUse> Schedule::next_use(StorageId storage, Bytes size) const {
  const std::optional<SlotIndex> slot = matcher_ ? matcher_->slot_of(storage) : std::nullopt;
  if (!slot) return std::nullopt;
  const Slot& role = known_->trace.slots[*slot];
  if (!role.plannable) return std::nullopt;
  const OpIndex here = position();
  const OpIndex next = known_->index.next_use(*slot, here);
  if (next == kAfterStep) {
    const OpIndex steps_end = known_->trace.size();
    if (!role.carried() || !role.survives()) {
      return NextUse{.distance = std::max(std::min(role.end, steps_end) - here, 0)};
    }
    return NextUse{.distance =
                       steps_end - here + std::min(known_->index.next_use(*slot, 0), steps_end)};
  }
  NextUse use{.distance = next - here, .in_this_step = true, .position = next};
  const std::vector<const Swap*>& swaps = known_->by_slot[*slot];
  const auto swap = std::ranges::lower_bound(swaps, next, {}, &Swap::needed_at);
  use.planned = swap != swaps.end() && (*swap)->needed_at == next;
  use.load_at = use.planned ? (*swap)->in_at : load_position(known_->index, next, size, machine_);
  return use;
}

Bytes Schedule::growth_until(OpIndex position) const {
  const OpIndex here = this->position();
  if (known_ == nullptr || here >= std::min(position, known_->trace.size())) return 0;
  const auto demand = known_->index.demand.begin();
  return *std::max_element(demand + here, demand + position) -
         (demand[here] - known_->index.growth[here]);
}

}  // namespace ebbtide
