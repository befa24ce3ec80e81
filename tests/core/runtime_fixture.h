#pragma once

#include "backends/cpu/cpu_backend.h"
#include "support.h"

namespace ebbtide {

class PlainOwner final : public Owner {
 public:
  explicit PlainOwner(const void* identity) : identity_(identity) {}
  const void* identity() const override { return identity_; }
  void set_watched(bool /*watched*/) override {}
  bool lent() const override { return false; }
  bool watchable() const override { return true; }

 private:
  const void* identity_;
};

class PlainFramework final : public Framework {
  std::unique_ptr<Owner> own(void* handle) override { return std::make_unique<PlainOwner>(handle); }
  BytesByReason left_alone() override { return {}; }
};

struct Tensor {
  os::Span bytes;
  std::uint64_t seed = 0;
};

// Checks that its inputs are what they first were, and fills its result again.
class PlainReplay final : public Replay {
 public:
  PlainReplay(CpuRuntime& runtime, const OperatorInfo& info, std::vector<Tensor> inputs,
              Tensor result)
      : runtime_(runtime), info_(info), inputs_(std::move(inputs)), result_(result) {}

  const OperatorInfo& info() const override { return info_; }
  Bytes footprint() const override { return 0; }
  Foreign foreign_input(std::size_t /*input*/) const override { return {}; }
  void run(std::span<const os::Span> inputs, Operation& operation,
           const Results& results) const override {
    const os::Span bytes{runtime_.allocate(result_.bytes.size, operation), result_.bytes.size};
    for (std::size_t i = 0; i < inputs.size(); ++i) EXPECT_TRUE(holds(inputs[i], inputs_[i].seed));
    std::memset(bytes.data, 0, bytes.size);
    fill(bytes, result_.seed);
    results({&bytes, 1});
    runtime_.release(bytes.data, &operation);
  }

 private:
  CpuRuntime& runtime_;
  const OperatorInfo& info_;
  std::vector<Tensor> inputs_;
  Tensor result_;
};

// A sanitizer's own memory grows without bound, so these tests put the limit on storages directly.
class RuntimeTest : public testing::Test {
 protected:
  static constexpr Bytes kLimit = 12 * kMiB;

  explicit RuntimeTest(Bytes disk = kUnlimited)
      : session(runtime.open({.budget = 1024 * kGiB,
                              .disk = {.folder = kFolder, .caps = {.space = disk}},
                              .storage_cap = kLimit})) {
    runtime.enter(session, {});
  }

  // An operator that checks its inputs, and makes a tensor.
  Tensor run(const std::vector<Tensor>& inputs, Bytes size, std::uint64_t seed,
             bool repeatable = false) {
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
    if (repeatable) std::memset(result.bytes.data, 0, size);
    fill(result.bytes, seed);
    EXPECT_LE(runtime.stats(*session).resident_bytes, kLimit);
    const Operand made{result.bytes, result.bytes.data};
    Recording recording{.replay = std::make_unique<PlainReplay>(runtime, info, inputs, result),
                        .results = {result.bytes},
                        .in_graph = true};
    for (const Tensor& input : inputs) {
      recording.inputs.push_back({.bytes = input.bytes, .viewed = input.bytes.size});
    }
    runtime.end(operation, {&made, 1}, repeatable ? &recording : nullptr);
    return result;
  }

  void overwrite(Tensor& tensor, std::uint64_t seed) {
    Operation operation(info);
    const Operand operand{tensor.bytes, tensor.bytes.data, true};
    runtime.use(operation, {&operand, 1});
    EXPECT_TRUE(holds(tensor.bytes, tensor.seed));
    fill(tensor.bytes, tensor.seed = seed);
    runtime.end(operation, {});
  }

  void free(const Tensor& tensor) {
    EXPECT_EQ(runtime.release(tensor.bytes.data, nullptr), Runtime::Released::kDone);
  }

  void step(int layers, bool repeatable = false) {
    std::vector<Tensor> saved{run({}, kMiB, 0)};
    for (int i = 1; i < layers; ++i) saved.push_back(run({saved.back()}, kMiB, i, repeatable));
    for (; !saved.empty(); saved.pop_back()) {
      free(run({saved.back()}, kMiB, 0));
      free(saved.back());
    }
    runtime.end_step(*session);
  }

  // Plans are made on another thread, which a sanitizer slows far more than it does a step.
  template <typename Steps>
  void repeat_until_planned(Steps steps) {
    for (int round = 0, calm = 0; calm < 2; ++round) {
      ASSERT_LT(round, 150);
      const Counters before = runtime.stats(*session).total;
      steps();
      const Counters after = runtime.stats(*session).total;
      calm =
          after.rescues == before.rescues && after.plans_built == before.plans_built ? calm + 1 : 0;
    }
  }

  void expect_empty() {
    EXPECT_EQ(runtime.stats(*session).resident_bytes, 0);
    EXPECT_EQ(runtime.stats(*session).spilled_bytes, 0);
  }

  const OperatorInfo info{.name = "op", .kind = 7};
  PlainFramework framework;
  CpuRuntime runtime{framework};
  std::shared_ptr<EngineSession> session;
};

}  // namespace ebbtide
