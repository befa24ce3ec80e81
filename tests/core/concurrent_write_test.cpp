// Operators of two threads that overlap in time. One thread plays both, so that the order is exact.
#include "rigs.h"

namespace ebbtide {
namespace {

constexpr Bytes kHalf = kMiB;

// Fills one half of its input in place.
class HalfFillReplay final : public Replay {
 public:
  HalfFillReplay(const OperatorInfo& info, int half, std::uint64_t seed)
      : info_(info), half_(half), seed_(seed) {}

  const OperatorInfo& info() const override { return info_; }
  Bytes footprint() const override { return 0; }
  Foreign foreign_input(std::size_t /*input*/) const override { return {}; }
  void run(std::span<const os::Span> inputs, Operation& /*operation*/,
           const Results& results) const override {
    fill({inputs.front().data + half_ * kHalf, kHalf}, seed_);
    results(inputs);
  }

 private:
  const OperatorInfo& info_;
  int half_;
  std::uint64_t seed_;
};

class ConcurrentWriteTest : public testing::Test, public CpuRig {
 protected:
  void TearDown() override { free(shared); }

  os::Span half(int which) const { return {shared.bytes.data + which * kHalf, kHalf}; }

  void start(OpScope& scope, bool writes) { scope.use(std::array{shared.operand(writes)}); }

  void finish_filling(OpScope& scope, int which, std::uint64_t seed) {
    fill(half(which), seed);
    Recording recording{.replay = std::make_unique<HalfFillReplay>(info, which, seed),
                        .inputs = {{.bytes = shared.bytes, .overwritten = true}},
                        .results = {shared.bytes},
                        .in_graph = true};
    scope.end({}, &recording);
  }

  // Its replay fails the test unless `shared` is what it was at first.
  Tensor finish_reading(OpScope& scope) {
    const Tensor result = compute(scope.operation(), {}, kMiB, 9);
    Recording recording = recording_of({shared}, result);
    scope.end(std::array{result.operand(true)}, &recording);
    return result;
  }

  // Evicts everything, and returns the bytes that were dropped and not swapped.
  Bytes evict_all() {
    engine().push_out(/*drop=*/true);
    const Counters counters = stats().total;
    EXPECT_GE(counters.dropped_bytes + counters.swapped_out_bytes, shared.bytes.size);
    return counters.dropped_bytes;
  }

  void expect_halves(std::uint64_t low, std::uint64_t high) {
    OpScope reader(engine(), info);
    start(reader, false);
    EXPECT_TRUE(holds(half(0), low));
    EXPECT_TRUE(holds(half(1), high));
  }

  const Tensor shared = run({}, 2 * kHalf, 1, true);
  OpScope first{engine(), info};
  OpScope second{engine(), info};
};

TEST_F(ConcurrentWriteTest, AWriteDuringAnotherSurvivesEviction) {
  start(first, true);
  start(second, true);
  finish_filling(second, 1, 3);
  finish_filling(first, 0, 2);
  EXPECT_EQ(evict_all(), 0);
  expect_halves(2, 3);
}

TEST_F(ConcurrentWriteTest, AWriteThatOutlastsAnotherSurvivesEviction) {
  start(first, true);
  start(second, true);
  finish_filling(first, 0, 2);
  finish_filling(second, 1, 3);
  EXPECT_EQ(evict_all(), 0);
  expect_halves(2, 3);
}

TEST_F(ConcurrentWriteTest, WritesInTurnAreBothReplayed) {
  start(first, true);
  finish_filling(first, 0, 2);
  start(second, true);
  finish_filling(second, 1, 3);
  EXPECT_EQ(evict_all(), shared.bytes.size);
  expect_halves(2, 3);
}

TEST_F(ConcurrentWriteTest, AReaderIsNotReplayedIfAWriteCameWhileItRan) {
  start(first, false);
  start(second, true);
  finish_filling(second, 1, 3);
  const Tensor result = finish_reading(first);
  EXPECT_EQ(evict_all(), shared.bytes.size);
  free(run({result}, kMiB, 0));
  free(result);
}

TEST_F(ConcurrentWriteTest, AReaderIsNotReplayedIfItRanDuringAWrite) {
  start(first, true);
  start(second, false);
  const Tensor result = finish_reading(second);
  finish_filling(first, 1, 3);
  evict_all();
  free(run({result}, kMiB, 0));
  EXPECT_EQ(stats().total.recomputed_bytes, 0);
  free(result);
}

TEST_F(ConcurrentWriteTest, ReadersThatOverlapAreBothReplayed) {
  start(first, false);
  start(second, false);
  const std::vector<Tensor> results{finish_reading(second), finish_reading(first)};
  EXPECT_EQ(evict_all(), shared.bytes.size + 2 * kMiB);
  free(run(results, kMiB, 0));
  for (const Tensor& result : results) free(result);
}

}  // namespace
}  // namespace ebbtide
