// The quality of plans for a fast device. All figures are the simulator's.
#include <gtest/gtest.h>

#include "llama_trace.h"
#include "predictions.h"

namespace ebbtide {
namespace {

using Update = Llama::Update;

Bytes carried_bytes(const Trace& trace) {
  Bytes sum = 0;
  for (const Slot& slot : trace.slots) sum += slot.carried() ? slot.size() : 0;
  return sum;
}

Prediction on_h100(const Trace& trace, const Limits& limits) {
  const Prediction outcome = planned(trace, limits);
  EXPECT_LE(outcome.peak, limits.memory);
  return outcome;
}

Seconds on_the_link(Bytes size) { return static_cast<double>(size) / kH100.read_speed; }

class EachAdamW : public testing::TestWithParam<Update> {};
INSTANTIATE_TEST_SUITE_P(DevicePlan, EachAdamW, testing::Values(Update::kForeach, Update::kFused));

TEST_P(EachAdamW, HidesAllThatTheLinkCarriesInAForwardPass) {
  const Trace trace = Llama{.update = GetParam()}.record();
  Seconds forward = 0;
  for (const Op& op : trace.ops) forward += op.replay_seconds.value_or(0);
  const Bytes memory =
      TraceIndex(trace).peak() - static_cast<Bytes>(kH100.trust * kH100.write_speed * forward);
  const Prediction outcome =
      on_h100(trace, {.memory = memory, .recompute = false, .machine = kH100});
  EXPECT_LE(outcome.seconds, 1.02 * outcome.roomy());
}

TEST_P(EachAdamW, BeatsFullRecomputationAtItsOwnPeak) {
  Llama model{.tokens = 16384, .update = GetParam()};
  const Trace trace = model.record();
  model.checkpointed = true;
  const TraceIndex rival(model.record());
  const Prediction outcome = on_h100(trace, {.memory = rival.peak(), .machine = kH100});
  EXPECT_GE(rival.start.back(), 1.15 * outcome.seconds);
  EXPECT_GT(outcome.recomputed, 0);
  EXPECT_GT(outcome.swapped_out, 0);
}

TEST(DevicePlan, StreamsOptimizerStateNearTheLinksBound) {
  const Trace trace = Llama{.update = Update::kFused}.record();
  const Bytes state = carried_bytes(trace);
  Seconds before_update = 0;
  for (const Op& op : trace.ops) before_update += op.name == "_fused_adamw_" ? 0 : op.seconds;
  // The update uses the gradients too, and what does not fit at its start is loaded during it.
  const Seconds bound = before_update + on_the_link(state / 3);
  EXPECT_LE(on_h100(trace, {.memory = state, .machine = kH100}).seconds, 1.15 * bound);
}

TEST(DevicePlan, StreamsFrozenWeightsNearTheLinksBound) {
  const Trace trace = Llama{.tokens = 128, .sequence = 128, .update = Update::kFrozen}.record();
  const Bytes memory = carried_bytes(trace) / 4;
  // Each pass loads all the weights that the one before could not keep.
  const Seconds bound = 2 * on_the_link(carried_bytes(trace) - memory);
  EXPECT_LE(on_h100(trace, {.memory = memory, .machine = kH100}).seconds, 1.1 * bound);
}

TEST(DevicePlan, NeverWritesAFrozenWeightAgain) {
  const Trace trace =
      Llama{.layers = 4, .tokens = 128, .sequence = 128, .update = Update::kFrozen}.record();
  const Bytes quarter = carried_bytes(trace) / 4;
  const Limits limits{.memory = quarter, .host = quarter, .machine = kH100};
  const Plan plan = make_plan(trace, limits);
  Bytes disk_activations = 0;
  for (const Swap& swap : plan.swaps) {
    const Slot& slot = trace.slots[swap.slot];
    if (swap.to_disk && !slot.carried()) disk_activations += slot.size();
  }
  const Prediction outcome = predict(trace, plan, limits);
  EXPECT_GT(outcome.disk_read, 2 * quarter);
  EXPECT_LE(outcome.disk_written, disk_activations);
}

TEST(DevicePlan, GainsFromAFastDiskBehindASmallHost) {
  const Trace trace = Llama{.update = Update::kFused}.record();
  Limits limits{.memory = 15 * kGiB, .host = 3 * kGiB / 2, .machine = kH100};
  limits.machine.disk_write_speed = limits.machine.disk_read_speed = 20e9;
  const Prediction with_disk = on_h100(trace, limits);
  limits.disk = limits.host;
  EXPECT_GT(with_disk.disk_written, 0);
  EXPECT_LT(with_disk.seconds, on_h100(trace, limits).seconds);
}

}  // namespace
}  // namespace ebbtide
