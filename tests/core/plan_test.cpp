#include <gtest/gtest.h>

#include <algorithm>
#include <random>
#include <set>

#include "base/errors.h"
#include "plan/link_timeline.h"
#include "plan/profile.h"
#include "predictions.h"
#include "traces.h"

namespace ebbtide {
namespace {

std::string why_refused(const Plan& plan, const Limits& limits = {}) {
  try {
    checked(plan, Chain{.layers = 3, .repeatable = true}.record(), limits);
  } catch (const PlanError& error) {
    return error.what();
  }
  return "accepted";
}

TEST(Profile, AgreesWithPlainLoops) {
  std::mt19937 random(1);
  std::vector<Bytes> values(37);
  Profile profile(values);
  for (int round = 0; round < 2000; ++round) {
    const auto from = static_cast<OpIndex>(random() % values.size());
    const auto to = static_cast<OpIndex>(from + 1 + random() % (values.size() - from));
    const Bytes amount = static_cast<Bytes>(random() % 21) - 10;
    OpIndex last = from - 1;
    for (OpIndex op = from; op < to; ++op) last = values[op] > amount ? op : last;
    ASSERT_EQ(profile.last_above(from, to, amount), last);
    ASSERT_EQ(profile.max(from, to), *std::max_element(&values[from], values.data() + to));
    profile.add(from, to, amount);
    for (OpIndex op = from; op < to; ++op) values[op] += amount;
  }
}

TEST(LinkTimeline, FillsIdleMomentsAndRunsIntoTheNextStep) {
  LinkTimeline calendar(10);
  calendar.reserve(2, 4);
  calendar.reserve(5, 8);
  EXPECT_EQ(calendar.end(0, 2), 2);
  EXPECT_EQ(calendar.end(3, 2), 9);
  EXPECT_EQ(calendar.end(3, 4), 11);
  calendar.reserve(3, 11);
  EXPECT_EQ(calendar.end(5, 1), 12);
  EXPECT_GT(calendar.end(5, 2), 20);
}

TEST(Simulator, CountsBytesInFlightAndStalls) {
  const Trace trace = Chain{.layers = 3, .weight = 0, .activation = 100, .op_seconds = 1}.record();
  // The input is idle from operator 2 to 6. Its write takes 4 s, and operator 4 needs its room.
  const Plan plan{.swaps = {{.slot = 0, .out_at = 2, .in_at = 6, .needed_at = 6}}};
  const Prediction outcome = predict(trace, plan,
                                     {.memory = 400,
                                      .machine = {.write_speed = 25,
                                                  .read_speed = 100,
                                                  .latency = 0,
                                                  .cost_per_transfer = 0,
                                                  .cost_per_byte = 0}});
  EXPECT_EQ(outcome.peak, 400);
  EXPECT_DOUBLE_EQ(outcome.stall, 2 + 1);
  EXPECT_DOUBLE_EQ(outcome.seconds, trace.size() + 3);
}

// The first activations, which a plan would evict first, and the longest.
Trace wishing(SavePolicy policy, int count) {
  Trace trace = Chain{.repeatable = true}.record();
  for (Slot& slot : trace.slots) {
    if (slot.carried() || count-- <= 0) continue;
    slot.policy = policy;
    slot.droppable = slot.droppable && policy < SavePolicy::kSwap;
  }
  return trace;
}

int evicted_wishes(const Trace& trace, Bytes memory) {
  const Plan plan = make_plan(trace, {.memory = memory});
  EXPECT_LE(predict(trace, plan, {.memory = memory}).peak, memory);
  std::set<SlotIndex> evicted;
  for (const Swap& swap : plan.swaps) evicted.insert(swap.slot);
  for (const Drop& drop : plan.drops) evicted.insert(drop.slot);
  return static_cast<int>(std::ranges::count_if(
      evicted, [&](SlotIndex slot) { return trace.slots[slot].policy != SavePolicy::kNone; }));
}

TEST(Planner, HeedsSavePoliciesAsFarAsTheLimitAllows) {
  EXPECT_EQ(evicted_wishes(wishing(SavePolicy::kSwap, 4), kGiB), 4);
  EXPECT_EQ(evicted_wishes(wishing(SavePolicy::kPreferKeep, 4), 300 * kMiB), 0);
  EXPECT_EQ(evicted_wishes(wishing(SavePolicy::kKeep, 4), 160 * kMiB), 0);
  EXPECT_GT(evicted_wishes(wishing(SavePolicy::kKeep, 20), 160 * kMiB), 0);
}

TEST(Planner, MovesNothingWhenTheStepFits) {
  const Trace trace = Chain{}.record();
  EXPECT_TRUE(make_plan(trace, {.memory = TraceIndex(trace).peak()}).empty());
}

TEST(Planner, HasNothingToDoInAnEmptyStep) { EXPECT_TRUE(make_plan({}, {.memory = -1}).empty()); }

TEST(Planner, HidesTheSwapsWhenTheLinkKeepsUp) {
  const Trace trace = Chain{}.record();
  const Bytes peak = std::ranges::max(TraceIndex(trace).demand);
  const Prediction outcome = planned(trace, {.memory = peak / 4});
  EXPECT_LE(outcome.peak, peak / 4);
  EXPECT_LT(outcome.stall, 0.005 * outcome.seconds);
  EXPECT_LT(outcome.swapped_out, peak);
}

TEST(Planner, ComesAsCloseAsItCanToAnImpossibleLimit) {
  const Chain chain;
  EXPECT_EQ(planned(chain.record(), {.memory = 0}).peak, 3 * chain.activation + chain.weight);
}

TEST(Simulator, ADropCostsItsReplayAndThoseOfItsDroppedInputs) {
  const Trace trace =
      Chain{.layers = 4, .weight = 0, .activation = 100, .op_seconds = 1, .repeatable = true}
          .record();
  const auto result_of = [&](OpIndex op) { return trace.ops[op].uses.back().slot; };
  const Plan plan{.drops = {{result_of(1), 3}, {result_of(2), 4}}};
  const Prediction outcome =
      predict(trace, plan, {.memory = 1000, .machine = {.cost_per_drop = 0}});
  EXPECT_EQ(outcome.recomputed, 200);
  EXPECT_DOUBLE_EQ(outcome.replay, 2);
  EXPECT_EQ(outcome.peak, TraceIndex(trace).peak() - 100);
}

TEST(Planner, LeavesCheckpointsWhenThereIsNoDisk) {
  const Chain chain{.layers = 100, .weight = 0, .repeatable = true};
  const Prediction outcome = planned(chain.record(), {.memory = 24 * chain.activation, .disk = 0});
  EXPECT_LE(outcome.peak, 24 * chain.activation);
  EXPECT_EQ(outcome.swapped_out, 0);
  EXPECT_LT(outcome.replay, chain.layers * chain.op_seconds);
}

TEST(Planner, MixesSwapsAndDropsWhereNeitherAloneIsBest) {
  const Trace trace = Chain{.repeatable = true}.record();
  Limits limits{.memory = TraceIndex(trace).peak() / 2, .machine = {.bandwidth = 100e6}};
  const Prediction joint = planned(trace, limits);
  EXPECT_GT(joint.swapped_out, 0);
  EXPECT_GT(joint.recomputed, 0);
  limits.recompute = false;
  EXPECT_LT(joint.seconds, planned(trace, limits).seconds);
  EXPECT_LT(joint.seconds, planned(trace, {.memory = limits.memory, .disk = 0}).seconds);
}

TEST(Check, GivesTheReasonWhyAPlanIsInvalid) {
  const auto says = [](const std::string& text, const char* part) {
    return text.find(part) != std::string::npos;
  };
  // Slot 0 is the input, and slot 2 the first layer's result.
  EXPECT_PRED2(says, why_refused({.drops = {{2, 3}}}), "accepted");
  EXPECT_PRED2(says, why_refused({.drops = {{99, 3}}}), "has only");
  EXPECT_PRED2(says, why_refused({.drops = {{2, 2}}}), "uses it");
  EXPECT_PRED2(says, why_refused({.drops = {{0, 2}}}), "not droppable");
  EXPECT_PRED2(says, why_refused({.drops = {{2, 3}}}, {.recompute = false}), "recompute is off");
  EXPECT_PRED2(says, why_refused({.swaps = {{2, 3}}, .drops = {{2, 4}}}), "already");
  EXPECT_PRED2(says, why_refused({.swaps = {{2, 3}}}, {.disk = 0}), "no disk");
  EXPECT_PRED2(says, why_refused({.swaps = {{2, 4, 3}}}), "not between");
  const Plan to_disk{.swaps = {{.slot = 2, .out_at = 3, .to_disk = true}}};
  EXPECT_PRED2(says, why_refused(to_disk, {.host = kMiB}), "accepted");
  EXPECT_PRED2(says, why_refused(to_disk), "no tier beyond");
  EXPECT_PRED2(says, why_refused(to_disk, {.disk = kMiB, .host = kMiB}), "no tier beyond");
}

void expect_random_steps_fit(unsigned first_seed, unsigned end_seed) {
  for (unsigned seed = first_seed; seed < end_seed; ++seed) {
    std::mt19937 random(seed);
    Recorder recorder;
    std::vector<StorageFacts> live;
    std::uint64_t id = 0;
    const auto make = [&] {
      const auto size = static_cast<Bytes>(1 + random() % 8) * kMiB;
      return live.emplace_back(StorageFacts{StorageId{++id}, size, recorder.clock()});
    };
    for (int i = 0; i < 10; ++i) make();
    for (int op = 0; op < 150; ++op) {
      recorder.begin_op("op", 1, 2);
      recorder.add_use(live[random() % live.size()], false);
      recorder.add_use(live[random() % live.size()], random() % 2 == 0);
      recorder.add_use(make(), true);
      recorder.note_droppable(live.back(), seed % 2 == 0);
      recorder.end_op(1e-3 * static_cast<double>(random() % 20), (op % 3) * kMiB, 0,
                      op % 5 > 0 ? std::optional(1e-3) : std::nullopt);
      if (random() % 2 == 0) continue;
      std::swap(live[random() % live.size()], live.back());
      recorder.note_free(live.back());
      live.pop_back();
    }
    for (const StorageFacts& storage : live) recorder.note_survivor(storage);
    const Bytes limit = (26 + seed % 40) * kMiB;
    const Trace trace = recorder.finish();
    EXPECT_LE(planned(trace, {.memory = limit}).peak, limit) << "seed " << seed;
    if (seed % 7 > 0) continue;
    const Limits tiered{.memory = limit, .host = seed * kMiB, .machine = {.margin = 0, .trust = 1}};
    EXPECT_LE(planned(trace, tiered).peak, limit) << "three tiers, seed " << seed;
  }
}

TEST(Planner, FitsRandomStepsWheneverEachOperatorFits) { expect_random_steps_fit(0, 8); }

// The suite `Long` runs in `make test-long`.
TEST(Long, ThePlannerFitsFurtherRandomSteps) { expect_random_steps_fit(8, 60); }

}  // namespace
}  // namespace ebbtide
