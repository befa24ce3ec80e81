#include "backends/device/device_backend.h"

#include <random>
#include <thread>

#include "simulated_device.h"

namespace ebbtide {
namespace {

struct DeviceTensor {
  DeviceBlock* block = nullptr;
  std::unique_ptr<Buffer> own;  // until it is taken over, and once it is given back
  Bytes size = 0;
  std::uint64_t seed = 0;

  Operand operand(bool writes) {
    return {.bytes = block->name(), .handle = this, .writes = writes};
  }
  os::Span bytes() const { return {own ? own->data() : block->data(), size}; }
};

class TensorOwner final : public DeviceOwner {
 public:
  explicit TensorOwner(void* handle) : tensor_(*static_cast<DeviceTensor*>(handle)) {}

  const void* identity() const override { return &tensor_; }
  void set_watched(bool /*watched*/) override {}
  bool lent() const override { return false; }
  bool watchable() const override { return true; }
  void restore(std::unique_ptr<Buffer> buffer) override { tensor_.own = std::move(buffer); }

 private:
  DeviceTensor& tensor_;
};

class DeviceRuntimeTest : public testing::Test, public Framework {
 protected:
  static constexpr Bytes kCapacity = 6 * kMiB;

  DeviceRuntimeTest() {
    session = runtime.open({.budget = kCapacity, .disk = {kFolder}, .host_budget = 4 * kMiB});
    runtime.enter(session, {});
  }

  std::unique_ptr<Owner> own(void* handle) override {
    return std::make_unique<TensorOwner>(handle);
  }
  BytesByReason left_alone() override { return {}; }

  // One operator, which reads `input` if there is one.
  std::unique_ptr<DeviceTensor> make(Bytes size, std::uint64_t seed, DeviceTensor* input) {
    static const OperatorInfo kInfo{.name = "make", .kind = 5, .allocates = true};
    auto made = std::make_unique<DeviceTensor>(DeviceTensor{nullptr, nullptr, size, seed});
    Operation operation(kInfo);
    if (input != nullptr) runtime.use(operation, std::array{input->operand(false)});
    runtime.launch(operation, {.signature = static_cast<Hash>(size), .guess = size, .kernel = [&] {
                                 made->own = device.allocate(size);
                                 if (input != nullptr) device.check(input->bytes(), input->seed);
                                 device.write(made->bytes(), seed);
                               }});
    runtime.take_over(
        made.get(), size, {&operation, true}, [&] { return std::move(made->own); },
        [&](DeviceBlock& block) { made->block = &block; });
    runtime.end(operation, std::array{made->operand(true)});
    return made;
  }

  void release(std::unique_ptr<DeviceTensor> tensor) {
    if (!tensor->own) runtime.release(tensor->block->name().data, nullptr);
  }

  // A forward and a backward pass over some 12 MiB.
  void step(std::uint64_t seed) {
    std::mt19937 random(seed);
    std::vector<std::unique_ptr<DeviceTensor>> chain;
    for (std::uint64_t i = 0; i < 48; ++i) {
      DeviceTensor* last = chain.empty() ? nullptr : chain.back().get();
      chain.push_back(make(64 * kKiB << random() % 4, seed * 100 + i, last));
    }
    for (; !chain.empty(); chain.pop_back()) {
      release(make(64 * kKiB, 0, chain.back().get()));
      release(std::move(chain.back()));
    }
  }

  void TearDown() override {
    runtime.leave(*session);
    const Stats stats = runtime.stats(*session);
    runtime.close(*session, 0);
    session.reset();
    device.expect_no_fault();
    EXPECT_GT(stats.total.written_bytes, 0);
    EXPECT_EQ(device.memory().allocated, 0);
  }

  SimulatedDevice device{{.capacity = kCapacity, .schedule = sim::Schedule::kRandom}};
  DeviceRuntime runtime{*this, device};
  std::shared_ptr<EngineSession> session;
};

TEST_F(DeviceRuntimeTest, LearnsAPlanForAStepOfTwiceTheCapacity) {
  for (int i = 0; i < 6; ++i) {
    step(1);
    runtime.end_step(*session);
  }
  EXPECT_TRUE(runtime.replaying(*session));
}

TEST_F(DeviceRuntimeTest, WithNoBudgetAnOrderedStorageWaitsForStreamsThatUsedItBefore) {
  step(1);
  runtime.leave(*session);
  runtime.close(*session, 0);
  runtime.stand_by({.budget = kCapacity, .disk = {kFolder}, .host_budget = 4 * kMiB});
  const StreamId other = device.new_stream();
  for (std::uint64_t round = 1; round <= 20; ++round) {
    DeviceTensor tensor{nullptr, device.allocate(256 * kKiB), 256 * kKiB, round};
    device.write(tensor.bytes(), round);
    device.record_event(StreamId{0})->block(other);
    SimulatedDevice::current = other;
    const OperatorInfo info{.name = "read", .kind = 6};
    Operation operation(info);
    runtime.launch(operation, {.kernel = [&] { device.check(tensor.bytes(), round); }});
    SimulatedDevice::current = StreamId{0};

    runtime.take_over(
        &tensor, tensor.size, {.on_this_stream = true, .ordered = true},
        [&] { return std::move(tensor.own); }, [&](DeviceBlock& block) { tensor.block = &block; });
    runtime.give(tensor.operand(false),
                 {.policy = SavePolicy::kSwap, .group = GroupId{1}, .even_if_shared = true});
    runtime.command(GroupId{1}, ManualSwapper::Command::kWaitOffload);
    ASSERT_EQ(tensor.block->data(), nullptr);
    device.write({device.allocate(tensor.size)->data(), tensor.size}, 0);
    runtime.release(tensor.block->name().data, nullptr);
  }
  runtime.enter(session, {});
}

TEST_F(DeviceRuntimeTest, ServesThreadsOnStreamsOfTheirOwn) {
  std::jthread other([&] {
    SimulatedDevice::current = device.new_stream();
    for (int i = 0; i < 4; ++i) step(10 + i);
  });
  for (int i = 0; i < 4; ++i) {
    step(1);
    runtime.end_step(*session);
  }
}

TEST_F(DeviceRuntimeTest, ALentStorageLeavesBehindItsBorrowersLastKernel) {
  step(1);
  const StreamId other = device.new_stream();
  const OperatorInfo info{.name = "data_ptr", .kind = 3};
  const Loans::Request request{Borrower{1}, Loans::Kind::kArgument};
  for (std::uint64_t round = 1; round <= 20; ++round) {
    auto tensor = make(256 * kKiB, round, nullptr);
    SimulatedDevice::current = other;
    Operation operation(info);
    runtime.use(operation, std::array{tensor->operand(true)});
    runtime.lend(tensor->operand(true), request, /*brief=*/false);
    runtime.end(operation, {});
    const os::Span address = tensor->bytes();

    SimulatedDevice::current = StreamId{0};
    release(make(64 * kKiB, 0, tensor.get()));
    runtime.push_out(false);
    ASSERT_EQ(tensor->block->data(), address.data);
    SimulatedDevice::current = other;
    device.check(address, round);

    SimulatedDevice::current = StreamId{0};
    runtime.end_brief_loans(request.borrower);
    runtime.end_unprotected_loans();
    runtime.push_out(false);
    ASSERT_EQ(tensor->block->data(), nullptr);
    release(make(256 * kKiB, 0, nullptr));
    release(std::move(tensor));
  }
}

TEST(Holes, AWindowHasTheFewestBytesThatFitElsewhere) {
  const std::vector<Occupant> occupants = {
      {4, 6, true}, {12, 1, true}, {16, 2, false}, {23, 2, true}};
  EXPECT_EQ(largest_hole(occupants, 25), 5);
  const Window window = cheapest_window(occupants, 25, 6, Fit::kAtOnce).value_or(Window());
  EXPECT_EQ(std::tuple(window.from, window.to, window.first, window.last),
            std::tuple(10, 16, 1U, 2U));
  EXPECT_FALSE(cheapest_window(occupants, 25, 12, Fit::kAtOnce));
  EXPECT_EQ(cheapest_window(occupants, 25, 12, Fit::kInSum).value_or(Window()).to, 12);
  EXPECT_FALSE(cheapest_window(occupants, 25, 15, Fit::kInSum));
}

}  // namespace
}  // namespace ebbtide
