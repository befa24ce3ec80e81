#include <gtest/gtest.h>

#include <algorithm>
#include <random>

#include "plan/planner.h"
#include "plan/profile.h"
#include "plan/simulator.h"
#include "traces.h"

namespace ebbtide {
namespace {

Prediction planned(const Trace& trace, Bytes limit, const Machine& machine = {}) {
  const TraceIndex index(trace);
  return simulate(trace, index, plan_swaps(trace, index, limit, machine), machine);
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

TEST(Simulator, CountsBytesInFlightAndStalls) {
  const Trace trace = Chain{.layers = 3, .weight = 0, .activation = 100, .op_seconds = 1}.record();
  // The input is idle from operator 2 to 6. Its write takes 4 s, and operator 4 needs its room.
  const Plan plan{.limit = 400, .swaps = {{.slot = 0, .out_at = 2, .in_at = 6, .needed_at = 6}}};
  const Prediction outcome = simulate(trace, TraceIndex(trace), plan,
                                      {.write_speed = 25, .read_speed = 100, .latency = 0});
  EXPECT_EQ(outcome.peak, 400);
  EXPECT_DOUBLE_EQ(outcome.stall, 2 + 1);
  EXPECT_DOUBLE_EQ(outcome.seconds, trace.size() + 3);
}

TEST(Planner, MovesNothingWhenTheStepFits) {
  const Trace trace = Chain{}.record();
  const TraceIndex index(trace);
  EXPECT_TRUE(plan_swaps(trace, index, std::ranges::max(index.demand), {}).swaps.empty());
}

TEST(Planner, HidesTheSwapsWhenTheLinkKeepsUp) {
  const Trace trace = Chain{}.record();
  const Bytes peak = std::ranges::max(TraceIndex(trace).demand);
  const Prediction outcome = planned(trace, peak / 4);
  EXPECT_LE(outcome.peak, peak / 4);
  EXPECT_LT(outcome.stall, 0.005 * outcome.seconds);
  EXPECT_LT(outcome.swapped_out, peak);
}

TEST(Planner, ComesAsCloseAsItCanToAnImpossibleLimit) {
  const Chain chain;
  EXPECT_EQ(planned(chain.record(), 0).peak, 3 * chain.activation + chain.weight);
}

TEST(Planner, FitsRandomStepsWheneverEachOperatorFits) {
  for (unsigned seed = 0; seed < 200; ++seed) {
    std::mt19937 random(seed);
    Recorder recorder;
    std::vector<StorageFacts> live;
    std::uint64_t id = 0;
    const auto make = [&] {
      const auto size = static_cast<Bytes>(1 + random() % 8) * kMiB;
      return live.emplace_back(StorageFacts{StorageId{++id}, size, recorder.clock()});
    };
    for (int i = 0; i < 10; ++i) make();
    for (int op = 0; op < 60; ++op) {
      recorder.begin_op("op", 1, 2);
      recorder.add_use(live[random() % live.size()], false);
      recorder.add_use(live[random() % live.size()], random() % 2 == 0);
      recorder.add_use(make(), true);
      recorder.end_op(1e-3 * static_cast<double>(random() % 20), (op % 3) * kMiB, 0);
      if (random() % 2 == 0) continue;
      std::swap(live[random() % live.size()], live.back());
      recorder.note_free(live.back());
      live.pop_back();
    }
    for (const StorageFacts& storage : live) recorder.note_survivor(storage);
    const Bytes limit = (26 + seed % 40) * kMiB;
    EXPECT_LE(planned(recorder.finish(), limit).peak, limit) << "seed " << seed;
  }
}

}  // namespace
}  // namespace ebbtide
