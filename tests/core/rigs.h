#pragma once

#include <gtest/gtest.h>

#include <array>

#include "backends/cpu/cpu_backend.h"
#include "backends/device/device_backend.h"
#include "engine/op_scope.h"
#include "simulated_device.h"

namespace ebbtide {

// Each back end, driven as a framework would drive it, behind the same few methods. An operator
// checks that its inputs hold their seeds, and fills its result from a seed of its own.

inline constexpr Bytes kLimit = 12 * kMiB;

// It advances with each operator, so that a step's times and plan do not depend on the machine.
inline std::atomic<std::int64_t> operators_run = 0;
inline Seconds operator_clock() { return static_cast<double>(operators_run) * 0.001; }

struct Tensor {
  os::Span bytes;  // on a device, its block's name
  std::uint64_t seed = 0;

  Operand operand(bool writes = false) const { return {bytes, bytes.data, writes}; }
};

class PlainOwner final : public Owner {
 public:
  explicit PlainOwner(void* handle) : handle_(handle) {}
  void* handle() const override { return handle_; }
  void set_watched(bool /*watched*/) override {}
  bool watchable() const override { return true; }

 private:
  void* handle_;
};

template <typename Base>
class PlainFramework : public Base, private Program {
 public:
  // Called by a thread that has been waiting for another.
  std::function<void()> on_wait = [] {};

 private:
  Program& program() override { return *this; }
  void yield() override { on_wait(); }
  std::unique_ptr<Owner> own(void* handle) override { return std::make_unique<PlainOwner>(handle); }
  BytesByReason left_alone() override { return {}; }
};

// What is the same for both back ends.
class Rig {
 public:
  virtual ~Rig() = default;

  virtual Engine& engine() = 0;
  virtual EngineSession& state() = 0;
  // The kernels, on operands that are in use.
  virtual Tensor compute(Operation& operation, const std::vector<Tensor>& inputs, Bytes size,
                         std::uint64_t seed) = 0;
  virtual void compute_in_place(Operation& operation, const Tensor& tensor, std::uint64_t seed) = 0;

  Tensor run(const std::vector<Tensor>& inputs, Bytes size, std::uint64_t seed,
             bool repeatable = false) {
    OpScope scope(engine(), info);
    std::vector<Operand> operands;
    std::ranges::transform(inputs, std::back_inserter(operands),
                           [](auto& input) { return input.operand(); });
    scope.use(operands);
    const Tensor result = compute(scope.operation(), inputs, size, seed);
    EXPECT_LE(stats().resident_bytes, kLimit);
    ++operators_run;
    Recording recording = recording_of(inputs, result);
    scope.end(std::array{result.operand(true)}, repeatable ? &recording : nullptr);
    return result;
  }

  Recording recording_of(const std::vector<Tensor>& inputs, const Tensor& result) {
    Recording recording{.replay = std::make_unique<Again>(*this, inputs, result),
                        .results = {result.bytes},
                        .in_graph = true};
    for (const Tensor& input : inputs) {
      recording.inputs.push_back({.bytes = input.bytes, .viewed = input.bytes.size});
    }
    return recording;
  }

  void overwrite(Tensor& tensor, std::uint64_t seed) {
    OpScope scope(engine(), info);
    scope.use(std::array{tensor.operand(true)});
    compute_in_place(scope.operation(), tensor, seed);
    tensor.seed = seed;
    scope.end();
  }

  void free(const Tensor& tensor) {
    EXPECT_EQ(engine().on_free(tensor.bytes.data, nullptr), Engine::Freed::kDone);
  }
  void check(const Tensor& tensor) { free(run({tensor}, Engine::kSmallest, 0)); }

  // A forward and a backward pass, with a MiB for each layer.
  void step(int layers, bool repeatable = false) {
    std::vector<Tensor> saved{run({}, kMiB, 0)};
    for (int i = 1; i < layers; ++i) saved.push_back(run({saved.back()}, kMiB, i, repeatable));
    for (; !saved.empty(); saved.pop_back()) {
      free(run({saved.back()}, kMiB, 0));
      free(saved.back());
    }
    engine().end_step(state());
    engine().check_invariants();
  }

  Stats stats() { return engine().stats(state()); }
  Counters counters() { return stats().total; }
  bool replaying() {
    return engine().with_lock([&] { return state().tracker().replaying(); });
  }
  void command(GroupId group, ManualSwapper::Command command) {
    engine().with_hints([&](ManualSwapper& hints) { hints.command(group, command); });
  }
  void expect_empty() {
    EXPECT_EQ(stats().resident_bytes, 0);
    EXPECT_EQ(engine().with_lock([&] { return engine().storages().count(); }), 0);
  }

  const OperatorInfo info{.name = "op", .kind = 7};

 private:
  class Again final : public Replay {
   public:
    Again(Rig& rig, std::vector<Tensor> inputs, const Tensor& result)
        : rig_(rig), inputs_(std::move(inputs)), result_(result) {}

    const OperatorInfo& info() const override { return rig_.info; }
    Bytes footprint() const override { return 0; }
    Foreign foreign_input(std::size_t /*input*/) const override { return {}; }
    void run(std::span<const os::Span> inputs, Operation& operation,
             const Results& results) const override {
      std::vector<Tensor> now = inputs_;
      for (std::size_t i = 0; i < inputs.size(); ++i) now[i].bytes = inputs[i];
      const Tensor made = rig_.compute(operation, now, result_.bytes.size, result_.seed);
      results({&made.bytes, 1});
      rig_.engine().on_free(made.bytes.data, &operation);
    }

   private:
    Rig& rig_;
    std::vector<Tensor> inputs_;
    Tensor result_;
  };
};

// A sanitizer's own memory grows without bound, so the limit is put on storages directly.
class CpuRig : public Rig {
 public:
  explicit CpuRig(Bytes disk = kUnlimited, Planning planning = Planning::kAtOnce)
      : session(backend.open(
            {.budget = 1024 * kGiB,
             .disk = {.folder = kFolder, .caps = {.space = disk}, .assumed = Machine()},
             .storage_cap = kLimit,
             .planning = planning})) {
    backend.enter(session, {});
  }

  Engine& engine() override { return backend.engine(); }
  EngineSession& state() override { return session->state; }
  void close(Bytes room) { backend.close(*session, room); }

  Tensor compute(Operation& operation, const std::vector<Tensor>& inputs, Bytes size,
                 std::uint64_t seed) override {
    const Tensor result{{backend.allocate(size, operation), size}, seed};
    for (const Tensor& input : inputs) EXPECT_TRUE(holds(input.bytes, input.seed));
    std::memset(result.bytes.data, 0, size);
    fill(result.bytes, seed);
    return result;
  }
  void compute_in_place(Operation& /*operation*/, const Tensor& tensor,
                        std::uint64_t seed) override {
    EXPECT_TRUE(holds(tensor.bytes, tensor.seed));
    fill(tensor.bytes, seed);
  }
  // Once the session is closed.
  void check_and_free(const Tensor& tensor) {
    EXPECT_TRUE(holds(tensor.bytes, tensor.seed));
    free(tensor);
  }

  struct : PlainFramework<CpuFramework> {
  } framework;
  CpuBackend backend{framework, &operator_clock};
  std::shared_ptr<CpuSession> session;
};

class DeviceRig : public Rig {
 public:
  // With no `space` below, the host tier has its least size, and nothing goes beyond it.
  explicit DeviceRig(Bytes space = kUnlimited, Planning planning = Planning::kAtOnce,
                     std::size_t capacity = kLimit, sim::Schedule schedule = sim::Schedule::kRandom)
      : device({.capacity = capacity, .schedule = schedule}) {
    open(options(space, planning), nullptr);
  }
  // Another device of the same session.
  DeviceRig(const std::shared_ptr<HostStore>& store, SimulatedDevice::Beside beside)
      : device(beside) {
    open(options(kUnlimited, Planning::kInBackground), store);
  }
  ~DeviceRig() override { device.expect_no_fault(); }

  static SessionOptions options(Bytes space = kUnlimited, Planning planning = Planning::kAtOnce) {
    return {.budget = kLimit,
            .disk = {.folder = kFolder, .caps = {.space = space}},
            .planning = planning,
            .host_budget = space > 0 ? 4 * kMiB : 0};
  }
  static os::Span bytes_of(const Tensor& tensor) {
    return {DeviceBlock::named(tensor.bytes.data).data(), tensor.bytes.size};
  }

  Engine& engine() override { return backend.engine(); }
  EngineSession& state() override { return session->state; }
  void close(Bytes room) { backend.close(*session, room); }

  Tensor compute(Operation& operation, const std::vector<Tensor>& inputs, Bytes size,
                 std::uint64_t seed) override {
    std::unique_ptr<Buffer> buffer;
    backend.launch(
        operation,
        {.signature = static_cast<Hash>(size), .guess = size, .kernel = [&] {
           buffer = device.allocate(size);
           for (const Tensor& input : inputs) device.check(bytes_of(input), input.seed);
           device.write({buffer->data(), size}, seed + (operation.replay ? wrong_in_replays : 0));
         }});
    return {take_over(std::move(buffer), size, {&operation, true}), seed};
  }
  void compute_in_place(Operation& operation, const Tensor& tensor, std::uint64_t seed) override {
    backend.launch(operation, {.kernel = [&] {
                     device.check(bytes_of(tensor), tensor.seed);
                     device.write(bytes_of(tensor), seed);
                   }});
  }
  void check_and_free(const Tensor& tensor) {
    const auto restored = framework.restored.extract(tensor.bytes.data);
    ASSERT_TRUE(restored);
    device.check({restored.mapped()->data(), tensor.bytes.size}, tensor.seed);
  }

  os::Span take_over(std::unique_ptr<Buffer> buffer, Bytes size, DeviceBackend::Origin origin) {
    os::Span name;
    backend.take_over(
        nullptr, size, origin, [&] { return std::move(buffer); },
        [&](DeviceBlock& block) { name = block.name(); });
    return name;
  }

  SimulatedDevice device;
  struct : PlainFramework<DeviceFramework> {
    void restore(void* handle, std::unique_ptr<Buffer> buffer) override {
      restored[handle] = std::move(buffer);
    }
    std::map<void*, std::unique_ptr<Buffer>> restored;
  } framework;
  DeviceBackend backend{framework, device, &operator_clock};
  std::shared_ptr<DeviceSession> session;
  std::uint64_t wrong_in_replays = 0;

 private:
  void open(const SessionOptions& given, const std::shared_ptr<HostStore>& store) {
    session = backend.open(given, store ? store : HostTier::make_store(device, given));
    backend.enter(session);
  }
};

}  // namespace ebbtide
