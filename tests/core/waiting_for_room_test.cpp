#include <atomic>
#include <future>

#include "rigs.h"

namespace ebbtide {
namespace {

// One thread holds most of the room until another waits for it, or has gone ahead without it.
class WaitingForRoomTest : public testing::Test, public CpuRig {
 protected:
  WaitingForRoomTest() {
    framework.on_wait = [this] { release(); };
  }

  void release() {
    released = true;
    released.notify_all();
  }

  // Takes the tensor's address while another thread's operator has `held` bytes pinned.
  void expose_beside(Bytes held, const Tensor& tensor) {
    std::promise<void> holding;
    std::future<void> other = std::async(std::launch::async, [&] {
      OpScope scope(engine(), info);
      const std::byte* scratch = backend.allocate(held, scope.operation());
      holding.set_value();
      released.wait(false);
      engine().on_free(scratch, &scope.operation());
    });
    holding.get_future().wait();
    backend.expose(tensor.bytes.data);
    EXPECT_LE(stats().resident_bytes, kLimit);
    release();
  }

  Tensor dropped(const std::vector<Tensor>& inputs, Bytes size) {
    const Tensor result = run(inputs, size, 2, true);
    engine().push_out(true);
    EXPECT_EQ(counters().dropped_bytes, size);
    return result;
  }

  Tensor compute(Operation& operation, const std::vector<Tensor>& inputs, Bytes size,
                 std::uint64_t seed) override {
    const Tensor result = CpuRig::compute(operation, inputs, size, seed);
    if (operation.replay) in_replay();
    return result;
  }

  std::atomic<bool> released = false;
  std::function<void()> in_replay = [] {};
};

TEST_F(WaitingForRoomTest, AReadersReplayWaitsForAnotherThreadsOperator) {
  const Tensor result = dropped({}, 4 * kMiB);
  expose_beside(10 * kMiB, result);
  EXPECT_TRUE(holds(result.bytes, result.seed));
  free(result);
}

TEST_F(WaitingForRoomTest, TheCopyOfAnExposedInputWaitsForAnotherThreadsOperator) {
  const Tensor input = run({}, 3 * kMiB, 1);
  const Tensor result = dropped({input}, 4 * kMiB);
  expose_beside(10 * kMiB, input);
  fill(input.bytes, 99);
  check(result);
  free(result);
  free(input);
}

TEST_F(WaitingForRoomTest, AnOperatorWaitsForAReadersReplay) {
  const Tensor result = dropped({}, 8 * kMiB);
  std::future<void> other;
  in_replay = [&] {
    other = std::async(std::launch::async, [&] {
      EXPECT_NO_THROW(free(run({}, 6 * kMiB, 3)));
      release();
    });
    released.wait(false);
  };
  backend.expose(result.bytes.data);
  other.get();
  EXPECT_TRUE(holds(result.bytes, result.seed));
  free(result);
}

TEST_F(WaitingForRoomTest, AReaderDoesNotWaitForTheOperatorThatItRunsIn) {
  const Tensor result = dropped({}, 4 * kMiB);
  OpScope scope(engine(), info);
  const std::byte* scratch = backend.allocate(10 * kMiB, scope.operation());
  backend.expose(result.bytes.data);
  EXPECT_FALSE(released);
  EXPECT_TRUE(holds(result.bytes, result.seed));
  engine().on_free(scratch, &scope.operation());
  free(result);
}

}  // namespace

}  // namespace ebbtide
