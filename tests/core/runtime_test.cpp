#include "runtime/runtime.h"

#include <random>

#include "support.h"

namespace ebbtide {
namespace {

class PlainOwner final : public Owner {
 public:
  explicit PlainOwner(const void* identity) : identity_(identity) {}
  const void* identity() const override { return identity_; }
  void set_watched(bool /*watched*/) override {}
  bool lent() const override { return false; }

 private:
  const void* identity_;
};

class PlainFramework final : public Framework {
  bool take_over(const Operand& /*operand*/, bool /*capacity*/) override { return false; }
  std::unique_ptr<Owner> own(void* handle) override { return std::make_unique<PlainOwner>(handle); }
  bool can_watch() const override { return true; }
  BytesByReason left_alone() override { return {}; }
};

struct Tensor {
  os::Span bytes;
  std::uint64_t seed = 0;
};

// A sanitizer's own memory grows without bound, so these tests put the limit on storages directly.
class RuntimeTest : public testing::Test {
 protected:
  static constexpr Bytes kLimit = 12 * kMiB;

  RuntimeTest() { runtime.enter(session, {}); }

  // An operator that checks its inputs, and makes a tensor.
  Tensor run(const std::vector<Tensor>& inputs, Bytes size, std::uint64_t seed) {
    Operation operation(info);
    std::vector<Operand> operands;
    operands.reserve(inputs.size());
    for (const Tensor& input : inputs) operands.push_back({input.bytes, input.bytes.data});
    Tensor result{.bytes = {}, .seed = seed};
    try {
      runtime.use(operation, operands);
      result.bytes = {runtime.allocate(size, operation), size};
    } catch (...) {
      runtime.end(operation, {});
      throw;
    }
    for (const Tensor& input : inputs) EXPECT_TRUE(holds(input.bytes, input.seed));
    fill(result.bytes, seed);
    EXPECT_LE(runtime.stats(*session).resident_bytes, kLimit);
    const Operand made{result.bytes, result.bytes.data};
    runtime.end(operation, {&made, 1});
    return result;
  }

  void free(const Tensor& tensor) {
    EXPECT_EQ(runtime.release(tensor.bytes.data, nullptr), Runtime::Released::kDone);
  }

  void step(int layers) {
    std::vector<Tensor> saved{run({}, kMiB, 0)};
    for (int i = 1; i < layers; ++i) saved.push_back(run({saved.back()}, kMiB, i));
    for (; !saved.empty(); saved.pop_back()) {
      free(run({saved.back()}, kMiB, 0));
      free(saved.back());
    }
    runtime.end_step(*session);
  }

  void expect_empty() {
    EXPECT_EQ(runtime.stats(*session).resident_bytes, 0);
    EXPECT_EQ(runtime.stats(*session).spilled_bytes, 0);
  }

  const OperatorInfo info{.name = "op", .kind = 7};
  PlainFramework framework;
  Runtime runtime{framework};
  std::shared_ptr<Session> session =
      runtime.open({.budget = 1024 * kGiB, .spill_folder = kFolder, .storage_cap = kLimit});
};

TEST_F(RuntimeTest, RescuesTheFirstStepAndPlansTheNext) {
  step(40);
  EXPECT_GT(runtime.stats(*session).last_step.rescues, 0);
  for (int i = 0; i < 3; ++i) step(40);
  const Counters last = runtime.stats(*session).last_step;
  EXPECT_TRUE(runtime.replaying(*session));
  EXPECT_EQ(last.rescues, 0);
  EXPECT_GE(last.swapped_in_bytes, 40 * kMiB - kLimit);
  expect_empty();
}

TEST_F(RuntimeTest, AStalePlanStillHoldsTheLimit) {
  for (const int layers : {20, 20, 60, 3, 35}) step(layers);
  expect_empty();
}

TEST_F(RuntimeTest, KeepsAPlanForEachKindOfStep) {
  for (int i = 0; i < 4; ++i) {
    step(20);
    step(30);
  }
  const std::int64_t plans = runtime.stats(*session).total.plans_built;
  step(20);
  step(30);
  EXPECT_EQ(runtime.stats(*session).total.plans_built, plans);
  EXPECT_EQ(runtime.stats(*session).last_step.rescues, 0);
}

TEST_F(RuntimeTest, RefusesAnOperatorThatCannotFitAndGoesOn) {
  const Tensor input = run({}, 8 * kMiB, 1);
  EXPECT_THROW(run({input}, 8 * kMiB, 2), BudgetError);
  free(run({input}, kMiB, 2));
  free(input);
  expect_empty();
}

TEST_F(RuntimeTest, ReportsAFailedDiskAndGoesOn) {
  const Tensor first = run({}, 8 * kMiB, 1);
  {
    const Fault fault(os::Call::kWrite, ENOSPC);
    EXPECT_THROW(run({}, 8 * kMiB, 2), SpillError);
  }
  free(run({}, 8 * kMiB, 2));
  {
    const Fault fault(os::Call::kRead, EIO);
    EXPECT_THROW(run({first}, kMiB, 3), SpillError);
  }
  free(run({first}, kMiB, 3));
  free(first);
  expect_empty();
}

TEST_F(RuntimeTest, TwoOperatorsThatEachFitTakeTurns) {
  const auto work = [&] {
    const Tensor input = run({}, 5 * kMiB, 1);
    for (int round = 0; round < 40; ++round) free(run({input}, 5 * kMiB, 2));
    free(input);
  };
  std::thread other(work);
  work();
  other.join();
  expect_empty();
}

TEST_F(RuntimeTest, ThreadsShareTheLimitUnderSeededStress) {
  const auto work = [&](unsigned seed) {
    std::mt19937 random(seed);
    const auto size = [&] {
      return Runtime::kSmallest + static_cast<Bytes>(random() % (3 * kMiB));
    };
    std::vector<Tensor> live{run({}, size(), seed)};
    for (int round = 0; round < 200; ++round) {
      const Tensor input = live[random() % live.size()];
      if (random() % 10 == 0) runtime.expose(input.bytes.data);
      live.push_back(run({input, live[random() % live.size()]}, size(), random() % 1000));
      if (round % 25 == 24) runtime.end_step(*session);
      if (live.size() < 8) continue;
      std::swap(live[random() % live.size()], live.back());
      free(live.back());
      live.pop_back();
    }
    for (const Tensor& tensor : live) free(tensor);
  };
  std::thread other(work, 1);
  work(2);
  other.join();
  EXPECT_GT(runtime.stats(*session).total.swapped_in_bytes, 100 * kMiB);
  expect_empty();
}

}  // namespace
}  // namespace ebbtide
