#include <gtest/gtest.h>

#include <cmath>

#include "predictions.h"
#include "traces.h"

namespace ebbtide {
namespace {

// Slots 0, 1 and 2 are made by operators 0, 1 and 2, and read by 5, 6 and 7. Each has 100 bytes,
// and each operator takes a second. Operator 3 needs 300 bytes of scratch.
Trace three_idle_storages() {
  Trace trace{.ops = std::vector<Op>(8), .slots = {}};
  for (Op& op : trace.ops) op.seconds = 1;
  for (SlotIndex slot = 0; slot < 3; ++slot) {
    trace.slots.push_back({.storage = {.size = 100}, .born = slot, .end = slot + 6});
    trace.ops[slot].uses = {{slot, true}};
    trace.ops[slot + 5].uses = {{slot, false}};
    trace.ops[slot + 5].arguments = 1;
  }
  trace.ops[3].scratch = 300;
  return trace;
}

// A storage takes 1 s on the top link, and 10 s to write and 5 s to read on the far one.
Limits three_tiers(Bytes memory, Bytes host) {
  return {.memory = memory,
          .host = host,
          .machine = {.write_speed = 100,
                      .read_speed = 100,
                      .latency = 0,
                      .cost_per_transfer = 0,
                      .cost_per_byte = 0,
                      .disk_write_speed = 10,
                      .disk_read_speed = 20,
                      .trust = 0.9}};
}

// Each far transfer adds the disk's latency to what the tests work out.
Seconds whole_seconds(Seconds seconds) { return std::round(seconds * 100) / 100; }

const Swap kToDisk{.slot = 0, .out_at = 1, .to_disk = true};

TEST(ThreeTiers, ASwapToDiskFreesTheDeviceOnceTheStagingHoldsTheRest) {
  const auto stall = [](Bytes host) {
    const Prediction outcome =
        predict(three_idle_storages(), {.swaps = {kToDisk}}, three_tiers(500, host));
    EXPECT_EQ(outcome.peak, 500);
    EXPECT_EQ(outcome.disk_written, 100);
    EXPECT_EQ(outcome.disk_read, 100);
    return whole_seconds(outcome.stall);
  };
  // The disk has it all at 11 s, and gives it back at 16 s, where operator 5 could start at 5 s.
  EXPECT_EQ(stall(400), 11);
  // With 10 bytes of staging, operator 3 waits until 10 s, and the load starts at 12 s.
  EXPECT_EQ(stall(40), 7 + 5);
}

TEST(ThreeTiers, AFullStagingHoldsUpTheNearSwapsBehindIt) {
  Trace trace = three_idle_storages();
  trace.ops[4].seconds = 100;
  const Plan plan{.swaps = {kToDisk, {.slot = 1, .out_at = 2}}};
  constexpr Seconds kLoads = 5 + 1;
  EXPECT_EQ(whole_seconds(predict(trace, plan, three_tiers(400, 400)).stall), kLoads);
  // Half of the first is on disk at 6 s, and the second reaches the host at 7 s.
  EXPECT_EQ(whole_seconds(predict(trace, plan, three_tiers(400, 200)).stall), 4 + kLoads);
}

TEST(ThreeTiers, AnOverflowingHostSpillsItsOldestAtAPrice) {
  const Plan plan{.swaps = {{0, 1}, {1, 2}, {2, 3}}};
  const Prediction roomy = predict(three_idle_storages(), plan, three_tiers(300, 300));
  const Prediction tight = predict(three_idle_storages(), plan, three_tiers(300, 200));
  EXPECT_EQ(roomy.disk_written, 0);
  EXPECT_EQ(tight.disk_written, 100);
  EXPECT_EQ(tight.peak, 300);
  EXPECT_EQ(whole_seconds(tight.stall - roomy.stall), 10 + (5 - 1));
}

TEST(ThreeTiers, TheLongestGapsGoToDiskAndTheRestFitOnTheHost) {
  const Chain chain{.weight = 0};
  const Trace trace = chain.record();
  Limits limits{.memory = 8 * chain.activation,
                .host = 16 * chain.activation,
                .machine = {.write_speed = 10e9, .read_speed = 10e9}};
  const Plan plan = make_plan(trace, limits);
  OpIndex longest_on_host = 0;
  OpIndex shortest_on_disk = kAfterStep;
  Bytes to_disk = 0;
  for (const Swap& swap : plan.swaps) {
    const Bytes size = trace.slots[swap.slot].size();
    const OpIndex length = swap.needed_at - swap.out_at;
    if (size > 0 && !swap.to_disk) longest_on_host = std::max(longest_on_host, length);
    if (swap.to_disk) shortest_on_disk = std::min(shortest_on_disk, length);
    if (swap.to_disk) to_disk += size;
  }
  EXPECT_GT(longest_on_host, 0);
  EXPECT_GT(shortest_on_disk, longest_on_host);
  const Prediction outcome = predict(trace, plan, limits);
  EXPECT_LE(outcome.peak, limits.memory);
  EXPECT_EQ(outcome.disk_written, to_disk) << "the host spilled";
  EXPECT_EQ(outcome.swapped_out - to_disk, limits.host - limits.staging());

  limits.host = outcome.swapped_out;
  EXPECT_EQ(planned(trace, limits).disk_written, 0);
}

TEST(ThreeTiers, ALoadFromDiskStartsInTimeForBothHops) {
  const Chain chain{.weight = 0, .op_seconds = 0.01};
  const Limits limits{.memory = 16 * chain.activation,
                      .host = 8 * chain.activation,
                      .machine = {.write_speed = 50e9,
                                  .read_speed = 50e9,
                                  .disk_write_speed = 2e9,
                                  .disk_read_speed = 1e9,
                                  .margin = 0}};
  const Prediction outcome = planned(chain.record(), limits);
  EXPECT_GT(outcome.disk_read, 0);
  EXPECT_EQ(outcome.stall, 0);
}

TEST(ThreeTiers, DropsTakeThePlaceOfASlowDisk) {
  const Chain chain{.weight = 0, .repeatable = true};
  Limits limits{.memory = 10 * chain.activation,
                .host = 8 * chain.activation,
                .machine = {.write_speed = 50e9, .read_speed = 50e9}};
  const Prediction fast = planned(chain.record(), limits);
  EXPECT_GT(fast.disk_written, 0);
  limits.machine.disk_bandwidth = 10e6;
  const Prediction slow = planned(chain.record(), limits);
  EXPECT_LE(slow.peak, limits.memory);
  EXPECT_EQ(slow.disk_written, 0);
  EXPECT_GT(slow.swapped_out, 0);
  EXPECT_GT(slow.recomputed, fast.recomputed);
}

}  // namespace
}  // namespace ebbtide
