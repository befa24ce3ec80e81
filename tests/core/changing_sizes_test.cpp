// What the engine knows of a size that it has not seen, and of the step after the first.
#include <gtest/gtest.h>

#include <cmath>

#include "backends/device/cost_model.h"
#include "engine/steps/plan_cache.h"
#include "llama_trace.h"
#include "plan/interim.h"
#include "predictions.h"
#include "simulated_device.h"
#include "trace/setup.h"
#include "traces.h"

namespace ebbtide {
namespace {

// Attention's scores: their time and their memory grow with the square of the length.
class Scores {
 public:
  static Seconds seconds(std::int64_t length) { return 1e-9 * static_cast<double>(bytes(length)); }
  static Bytes bytes(std::int64_t length) { return length * length; }

  std::shared_ptr<OperatorCost> cost(std::int64_t length, std::int64_t width = 64) {
    return model_.cost_of({.signature = mix(length, width),
                           .family = 1,
                           .sizes = {length, width, length},
                           .kernel = {}});
  }

  void run(std::int64_t length) {
    const DeviceEventPtr start = device_.record_event(StreamId{0});
    device_.sim->launch(sim::kDefaultStream, {.seconds = seconds(length)});
    cost(length)->add_sample(start, device_.record_event(StreamId{0}));
    cost(length)->growth = bytes(length);
    device_.sim->timeline().synchronize_device(0);
  }

 private:
  SimulatedDevice device_{{}};
  CostModel model_;
};

TEST(CostModel, LearnsTheExponentFromTwoLengths) {
  Scores scores;
  scores.run(1000);
  scores.run(2000);
  for (const std::int64_t length : {1300, 1900, 3000}) {
    const std::shared_ptr<OperatorCost> cost = scores.cost(length);
    EXPECT_NEAR(cost->seconds() / Scores::seconds(length), 1, 0.02);
    const Bytes growth = cost->estimated_growth().value_or(0);
    EXPECT_GE(growth, Scores::bytes(length));
    EXPECT_LE(growth, Scores::bytes(length) / 100 * 103);
    EXPECT_EQ(cost->is_interpolated(), length < 2000);
  }
}

TEST(CostModel, GivesNoMemoryForSizesThatChangeUnevenly) {
  Scores scores;
  scores.run(1000);
  EXPECT_FALSE(scores.cost(1200, 512)->estimated_growth());
}

TEST(CostModel, GivesNoMemoryFarBeyondTheSizesThatHaveRun) {
  Scores scores;
  scores.run(10);
  scores.run(20);
  EXPECT_TRUE(scores.cost(100)->estimated_growth());
  EXPECT_FALSE(scores.cost(4000)->estimated_growth());
}

Trace chain_of(Bytes mebibytes) { return Chain{.activation = mebibytes * kMiB}.record(); }

TEST(PlanCache, StopsPlanningOnceTheRangeHasBeenSeen) {
  PlanCache cache(Planning::kAtOnce);
  const Limits limits{.memory = 200 * kMiB};
  const auto step = [&](Bytes size) {
    Trace trace = chain_of(size);
    std::shared_ptr<const CompiledPlan> followed;
    if (KnownStep* known = cache.find(trace.structure())) {
      const double scale = known->scaling.scale_of(known->trace, trace);
      followed = cache.compiled(*known, PlanLadder::notch_for(scale))->get();
      EXPECT_LE(predict(trace, followed->plan, limits).peak, limits.memory) << size;
    }
    cache.learn(std::move(trace), limits, followed.get());
  };
  for (const Bytes size : {24, 16, 32}) step(size);
  const std::int64_t built = cache.plans_built();
  for (Bytes size = 16; size <= 32; ++size) step(size);
  EXPECT_EQ(cache.plans_built(), built);
}

TEST(Setup, TheSecondStepStartsWithTheWeightsAndTheOptimizersState) {
  Recorder recorder;
  std::uint64_t next = 0;
  const auto run = [&](Hash kind, const std::vector<StorageFacts>& arguments, bool creates) {
    recorder.begin_op("op", kind, static_cast<int>(arguments.size()));
    for (const StorageFacts& argument : arguments) recorder.add_use(argument, !creates);
    const StorageFacts result{.id = StorageId{++next}, .size = kMiB, .born = recorder.clock()};
    if (creates) recorder.add_use(result, true);
    recorder.end_op(1, 0, 0);
    return result;
  };
  const StorageFacts weight = run(1, {}, true);
  run(2, {weight}, false);
  const StorageFacts activation = run(3, {weight}, true);
  recorder.note_droppable(activation, true);
  const StorageFacts gradient = run(4, {activation}, true);
  recorder.note_free(activation);
  const StorageFacts state = run(5, {}, true);
  run(6, {weight, gradient, state}, false);

  const Trace second = without_setup(recorder.finish());
  check_trace(second);
  EXPECT_EQ(second.size(), 3);
  for (const Slot& slot : second.slots) {
    EXPECT_EQ(slot.carried(), slot.storage.id == weight.id || slot.storage.id == state.id);
  }
  const Trace usual = Chain{}.record();
  EXPECT_EQ(without_setup(usual).structure(), usual.structure());
}

TEST(DevicePlan, MakesDoWithWhatIsPinnedUnlessPinningIsFast) {
  Llama model{.tokens = 16384, .update = Llama::Update::kFused};
  const Trace trace = model.record();
  model.checkpointed = true;
  Limits limits{
      .memory = TraceIndex(model.record()).peak(), .machine = kH100, .pinned = 256 * kMiB};
  const Prediction best = planned(trace, limits);
  ASSERT_GT(best.host_peak, 4 * kGiB);
  const std::optional<Plan> interim = make_interim_plan(trace, limits, best);
  ASSERT_TRUE(interim);
  EXPECT_LE(predict(trace, interim.value_or(Plan{}), limits).host_peak, best.host_peak / 4);
  limits.machine.pin_speed = 1e12;
  EXPECT_FALSE(make_interim_plan(trace, limits, best));
}

TEST(DevicePlan, IsNoSlowerThanCheckpointingOnAnyLink) {
  Llama model{.tokens = 16384, .update = Llama::Update::kFused};
  const Trace trace = model.record();
  model.checkpointed = true;
  const TraceIndex rival(model.record());
  for (const double speed : {12e9, 3e9, 0.1e9}) {
    Limits limits{.memory = rival.peak(), .machine = kH100};
    limits.machine.write_speed = limits.machine.read_speed = speed;
    const Prediction outcome = planned(trace, limits);
    EXPECT_LE(outcome.peak, limits.memory) << speed;
    EXPECT_LE(outcome.seconds, rival.start.back()) << speed;
  }
}

TEST(Planner, WritesNothingToDiskWhereRecomputingIsNearlyAsFast) {
  const auto written = [](Seconds replay) {
    Trace trace = Chain{.repeatable = true}.record();
    for (Op& op : trace.ops) {
      if (op.replay_seconds) op.replay_seconds = replay;
    }
    return planned(trace, {.memory = 300 * kMiB}).written;
  };
  EXPECT_EQ(written(0.005), 0);  // although a swap would cost less than half of that
  EXPECT_GT(written(0.05), 0);
}

}  // namespace
}  // namespace ebbtide
