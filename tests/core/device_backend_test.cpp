#include <thread>

#include "backends/device/holes.h"
#include "rigs.h"
#include "stress.h"

namespace ebbtide {
namespace {

class DeviceBackendTest : public testing::Test, public DeviceRig {
 protected:
  void TearDown() override {
    engine().leave(state());
    close(0);
    session.reset();
    EXPECT_EQ(device.memory().allocated, 0);
  }
};

TEST_F(DeviceBackendTest, WithNoBudgetAHintedStorageWaitsForStreamsThatUsedItBefore) {
  constexpr Bytes kSize = 256 * kKiB;
  engine().leave(state());
  close(0);
  backend.stand_by(options(), [&] { return HostTier::make_store(device, options()); });
  const StreamId other = device.new_stream();
  for (std::uint64_t round = 1; round <= 20; ++round) {
    std::unique_ptr<Buffer> buffer = device.allocate(kSize);
    const os::Span bytes{buffer->data(), kSize};
    device.write(bytes, round);
    device.record_event(StreamId{0})->block(other);
    SimulatedDevice::current = other;
    Operation operation(info);
    backend.launch(operation, {.kernel = [&] { device.check(bytes, round); }});
    SimulatedDevice::current = StreamId{0};

    const Tensor tensor{
        take_over(std::move(buffer), kSize, {.on_this_stream = true, .hinted = true})};
    engine().add_hint(tensor.operand(),
                      {.policy = SavePolicy::kSwap, .group = GroupId{1}, .even_if_shared = true});
    command(GroupId{1}, ManualSwapper::Command::kWaitOffload);
    ASSERT_EQ(bytes_of(tensor).data, nullptr);
    device.write({device.allocate(kSize)->data(), kSize}, 0);
    free(tensor);
  }
  backend.enter(session);
}

TEST_F(DeviceBackendTest, ServesThreadsOnStreamsOfTheirOwn) {
  {
    const std::jthread other([&] {
      SimulatedDevice::current = device.new_stream();
      for (int i = 0; i < 4; ++i) step(14 + i);
    });
    for (int i = 0; i < 4; ++i) step(20);
  }
  EXPECT_GT(counters().written_bytes, 0);
}

TEST_F(DeviceBackendTest, ALentStorageLeavesBehindItsBorrowersLastKernel) {
  const StreamId other = device.new_stream();
  const Loans::Request request{Borrower{1}, Loans::Kind::kArgument};
  for (std::uint64_t round = 1; round <= 20; ++round) {
    const Tensor tensor = run({}, 256 * kKiB, round);
    SimulatedDevice::current = other;
    {
      OpScope scope(engine(), info);
      scope.use(std::array{tensor.operand(true)});
      backend.lend(tensor.operand(true), request, /*brief=*/false);
    }
    const os::Span address = bytes_of(tensor);
    SimulatedDevice::current = StreamId{0};
    check(tensor);
    engine().push_out(false);
    ASSERT_EQ(bytes_of(tensor).data, address.data);

    SimulatedDevice::current = other;
    device.check(address, round);
    SimulatedDevice::current = StreamId{0};
    backend.with_loans([&](Loans& loans) {
      loans.end_brief(request.borrower);
      loans.end_unprotected();
    });
    engine().push_out(false);
    ASSERT_EQ(bytes_of(tensor).data, nullptr);
    free(run({}, 256 * kKiB, 0));
    free(tensor);
  }
}

TEST_F(DeviceBackendTest, AnotherDevicesOutOfMemoryErrorEvictsNothing) {
  const Tensor idle = run({}, kMiB, 1);
  const int other_device = 0;
  int attempts = 0;
  Operation operation(info);
  EXPECT_THROW(backend.launch(operation, {.kernel =
                                              [&] {
                                                ++attempts;
                                                throw NoRoom("another device is full", kMiB,
                                                             &other_device);
                                              }}),
               NoRoom);
  EXPECT_EQ(attempts, 1);
  EXPECT_EQ(counters().swapped_out_bytes, 0);
  free(idle);
}

// Each one's limit is its budget, so the machine has room for both.
TEST(DeviceSharingTest, TwoEnginesShareOneHostTierAndDiskUnderSeededStress) {
  DeviceRig first(kUnlimited, Planning::kInBackground, 3 * kLimit);
  DeviceRig second(first.session->host.store(), {first.device});
  const auto work = [](DeviceRig& rig, unsigned seed) {
    SimulatedDevice::current = rig.device.new_stream();
    const Tensor shared = rig.run({}, kMiB / 2, 7);
    stress(rig, shared, seed);
    rig.free(shared);
    rig.step(30);
  };
  {
    const std::jthread one([&] { work(first, 1); });
    const std::jthread other([&] { work(second, 2); });
  }
  for (DeviceRig* rig : {&first, &second}) {
    EXPECT_GT(rig->counters().written_bytes, 0);
    EXPECT_LE(rig->stats().host_bytes, DeviceRig::options().host_budget);
    rig->expect_empty();
  }
}

// An operator with no inputs, whose replays can be made to go wrong.
class DeviceReplayTest : public testing::Test, public DeviceRig {
 protected:
  DeviceReplayTest() : DeviceRig(kUnlimited, Planning::kAtOnce, kLimit, sim::Schedule::kLatest) {}

  void TearDown() override { EXPECT_GT(counters().dropped_bytes, 0); }

  void use() {
    OpScope scope(engine(), info);
    scope.use(std::array{tensor.operand()});
  }

  void drop_and_use(std::uint64_t wrong) {
    wrong_in_replays = wrong;
    engine().push_out(/*drop=*/true);
    use();
  }

  const Tensor tensor = run({}, 128 * kKiB, 1, true);
};

TEST_F(DeviceReplayTest, AMismatchIsReportedOnceBeforeValuesAreRead) {
  drop_and_use(0);
  EXPECT_NO_THROW(backend.confirm_replays());
  drop_and_use(7);
  EXPECT_THROW(backend.confirm_replays(), std::runtime_error);
  EXPECT_NO_THROW(backend.confirm_replays());
}

TEST_F(DeviceReplayTest, WithNoReadAMismatchIsReportedByAnOperatorOfALaterStep) {
  drop_and_use(7);
  engine().end_step(state());
  device.sim->timeline().synchronize_device(0);
  engine().end_step(state());
  EXPECT_THROW(use(), std::runtime_error);
}

TEST_F(DeviceReplayTest, ClosingReportsAMismatchThatIsStillOnItsWay) {
  drop_and_use(7);
  engine().leave(state());
  EXPECT_THROW(close(kUnlimited), std::runtime_error);
}

TEST_F(DeviceReplayTest, AfterClosingAWrongResultIsRefusedAtOnce) {
  engine().push_out(/*drop=*/true);
  engine().leave(state());
  wrong_in_replays = 7;
  close(kUnlimited);
  EXPECT_THROW(use(), std::runtime_error);
  wrong_in_replays = 0;
  EXPECT_NO_THROW(use());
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
