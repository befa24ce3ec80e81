#include "backends/device/host/pinned_io.h"

#include <linux/magic.h>
#include <sys/mman.h>
#include <sys/statfs.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "backends/device/host/host_store.h"
#include "simulated_device.h"

namespace ebbtide {
namespace {

// The kernel refuses direct I/O on secret memory, as it does on a driver's own mappings.
TEST(PinnedIo, MovesMemoryOnWhichTheKernelRefusesDirectIo) {
  constexpr Bytes kSize = 32 * kKiB;
  constexpr int kMemfdSecret = 447;
  const auto file = std::make_shared<SpillFile>(kFolder);
  const int descriptor = static_cast<int>(syscall(kMemfdSecret, 0));
  void* memory = MAP_FAILED;
  if (descriptor >= 0 && ftruncate(descriptor, kSize) == 0) {
    memory = mmap(nullptr, kSize, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, 0);
  }
  if (descriptor >= 0) close(descriptor);
  if (memory == MAP_FAILED || !file->direct()) GTEST_SKIP() << "no secret memory, or no direct I/O";

  const os::Span secret{static_cast<std::byte*>(memory), kSize};
  const Extent extent = file->reserve(kSize);
  fill(secret, 1);
  // btrfs falls back to a buffered write by itself.
  struct statfs system {};
  ASSERT_EQ(statfs(kFolder, &system), 0);
  if (system.f_type != BTRFS_SUPER_MAGIC) {
    EXPECT_THROW(extent.write(secret), SpillError);
  }
  PinnedIo().write(extent, secret);
  fill(secret, 2);
  PinnedIo().read(extent, secret);
  EXPECT_TRUE(holds(secret, 1));
  munmap(memory, kSize);
}

// Passes four times the host's cap through the store, in pieces that grow.
void store_and_load_again() {
  SimulatedDevice device({.schedule = sim::Schedule::kRandom});
  const auto store = std::make_shared<HostStore>(device.pinned_memory(), kMiB,
                                                 std::make_shared<SpillFile>(kFolder), kUnlimited);
  const auto buffer = device.allocate(store->largest_piece());
  const auto bytes = [&](int piece) {
    return os::Span{buffer->data(), store->largest_piece() / (piece < 4 ? 2 : 1)};
  };
  std::vector<std::shared_ptr<Piece>> pieces;
  for (int i = 0; i < 34; ++i) {
    device.write(bytes(i), i);
    device.record_event(device.current_stream())->block(device.out_stream());
    pieces.push_back(store->new_piece(store->join(device), bytes(i).size));
    pieces[i]->fill(buffer->data(), bytes(i).size)->block(device.current_stream());
  }
  for (int i = 0; i < std::ssize(pieces); ++i) {
    pieces[i]->fetch();
    device.record_event(device.current_stream())->block(device.in_stream());
    pieces[i]->copy(0, buffer->data(), bytes(i).size)->block(device.current_stream());
    device.check(bytes(i), i);
  }
  device.expect_no_fault();
  EXPECT_GE(store->read().bytes, 3 * kMiB);
}

TEST(PinnedIo, TheStoreLosesNothingWhenAWriteOrAReadIsRefused) {
  for (const os::Call call : {os::Call::kWrite, os::Call::kRead}) {
    const Fault fault(call, EFAULT, /*skip=*/1, /*count=*/1);  // past the file's own probe
    EXPECT_NO_THROW(store_and_load_again());
    EXPECT_TRUE(Fault::struck());
  }
}

TEST(PinnedIo, AnyOtherErrorIsStillReported) {
  const Fault fault(os::Call::kWrite, EIO, /*skip=*/1, /*count=*/1);
  EXPECT_THROW(store_and_load_again(), SpillError);
}

}  // namespace
}  // namespace ebbtide
