#include <gtest/gtest.h>

#include <random>

#include "trace/matcher.h"
#include "trace/timing.h"
#include "traces.h"

namespace ebbtide {
namespace {

// The known operator for each live one, or -1.
std::vector<OpIndex> follow(const Trace& known, const Trace& live,
                            std::vector<OpIndex> order = {}) {
  if (order.empty()) {
    for (OpIndex op = 0; op < live.size(); ++op) order.push_back(op);
  }
  std::vector<StorageFacts> carried;
  for (const Slot& slot : live.slots) {
    if (slot.carried()) carried.push_back(slot.storage);
  }
  const TraceIndex index(known);
  Matcher matcher(known, index, carried);
  std::vector<OpIndex> matches;
  for (const OpIndex position : order) {
    const Op& op = live.ops[position];
    std::vector<StorageId> ids;
    for (const Use& use : op.uses) ids.push_back(live.slots[use.slot].storage.id);
    const auto match = matcher.match(op, std::span(ids).first(op.arguments));
    if (match) matcher.bind_results(*match, std::span(ids).subspan(op.arguments));
    matches.push_back(match.value_or(-1));
  }
  return matches;
}

TEST(Trace, DemandCountsLiveSlots) {
  const Trace trace = Chain{.layers = 2, .weight = 1, .activation = 10}.record();
  EXPECT_EQ(TraceIndex(trace).demand, (std::vector<Bytes>{12, 22, 32, 42, 32, 2, 2}));
}

TEST(Interference, FindsWhatIoTakesFromNoisyOperators) {
  for (const double share : {0.0, 0.4}) {
    std::mt19937 random(1);
    std::uniform_real_distribution<double> unit;
    Trace trace = Chain{.layers = 2000}.record();
    for (Op& op : trace.ops) {
      const double io = unit(random) < 0.5 ? 0 : unit(random);
      op.io = io;
      op.seconds *= (0.7 + 0.6 * unit(random)) / (1 - share * io);
    }
    Interference interference;
    interference.learn(trace);
    EXPECT_NEAR(interference.share(), share, 0.03);
  }
}

TEST(Recorder, DoesNotGrowForStoragesThatComeAndGoUnseen) {
  Recorder recorder;
  for (std::uint64_t id = 1; id < 100; ++id) recorder.note_free({.id = StorageId{id}, .size = 1});
  EXPECT_TRUE(recorder.trace().slots.empty());
}

TEST(Matcher, MatchesOtherSizesAndOtherStorages) {
  const Trace known = Chain{.layers = 2}.record();
  const Trace live = Chain{.layers = 2, .activation = kMiB, .first_activation = 500}.record();
  EXPECT_EQ(known.structure(), live.structure());
  EXPECT_EQ(follow(known, live), (std::vector{0, 1, 2, 3, 4, 5, 6}));
}

TEST(Matcher, FindsItsPlaceAfterASkippedLayer) {
  const Trace trace = Chain{.layers = 12}.record();
  const std::vector order{0, 1, 2, 9, 10, 11, 12, 13, 14};
  EXPECT_EQ(follow(trace, trace, order), order);
}

// A norm and its backward pass, whose statistic is traced only from some size on.
Trace norm(bool with_statistic) {
  Recorder recorder;
  const auto add = [&](std::string_view name, std::vector<std::uint64_t> read, std::uint64_t made) {
    if (!with_statistic) std::erase(read, 3);
    if (read.empty()) return;
    recorder.begin_op(name, name.size(), static_cast<int>(read.size()));
    for (const std::uint64_t id : read) recorder.add_use({.id = StorageId{id}, .size = 1}, false);
    if (with_statistic || made != 3) recorder.add_use({.id = StorageId{made}, .size = 1}, true);
  };
  add("square", {1}, 2);
  add("mean", {2}, 3);
  add("mul", {1, 3}, 4);
  add("negative", {4}, 5);
  add("mul", {1, 5}, 6);
  return recorder.finish();
}

TEST(Matcher, KeepsItsPlaceWhenAnArgumentBecomesLargeOrSmall) {
  EXPECT_EQ(follow(norm(false), norm(true)), (std::vector{0, 1, 2, 3, 4}));
  EXPECT_EQ(follow(norm(true), norm(false)), (std::vector{0, 1, 2, 3, 4}));
}

TEST(Matcher, GoesBackForARepeatedPass) {
  const Trace trace = Chain{.layers = 2}.record();
  EXPECT_EQ(follow(trace, trace, {0, 1, 2, 3, 4, 0, 1, 2, 3, 4, 5, 6}),
            (std::vector{0, 1, 2, 3, 4, -1, 1, 2, 3, 4, 5, 6}));
}

TEST(Matcher, KnowsACarriedStorageByItsLineage) {
  Recorder recorder;
  recorder.begin_op("op", 1, 1);
  recorder.add_use({.id = StorageId{1}, .size = 1, .lineage = 77}, false);
  const Trace known = recorder.finish();
  const TraceIndex index(known);
  const std::vector<StorageFacts> live{{.id = StorageId{8}, .lineage = 77},
                                       {.id = StorageId{9}, .lineage = 78}};
  EXPECT_EQ(Matcher(known, index, live).storage_of(0), StorageId{8});
}

}  // namespace
}  // namespace ebbtide
