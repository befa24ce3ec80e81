#include "backends/cpu/pages/page_block.h"

#include <sys/syscall.h>
#include <sys/wait.h>

#include <csignal>
#include <thread>

#include "base/errors.h"
#include "support.h"

namespace ebbtide {
namespace {

constexpr Bytes kSize = 4 * kMiB + 64 * kKiB;

// The parameter turns one kernel feature off, so that the whole contract holds for each fallback.
class BlockTest : public testing::TestWithParam<bool os::Features::*> {
 protected:
  BlockTest() {
    if (GetParam() != nullptr) os::features().*GetParam() = false;
    file = std::make_shared<SpillFile>(kFolder);
    memory.arena.set_cap(64 * kMiB);
  }
  ~BlockTest() override { os::features() = features_; }

  std::unique_ptr<PageBlock> filled(std::uint64_t seed) {
    auto block = PageBlock::allocate(memory, kSize);
    fill(block->span(), seed);
    return block;
  }

  const os::Features features_ = os::features();
  Memory memory;
  std::shared_ptr<SpillFile> file;
};

TEST_P(BlockTest, GivesUpItsMemoryAndStaysValid) {
  auto block = filled(1);
  EXPECT_EQ(block->swap_out(*file), kSize);
  EXPECT_EQ(memory.arena.in_use(), 0);
  EXPECT_EQ(resident_bytes(block->span()), 0);
  EXPECT_TRUE(holds(block->span(), 1));

  fill(block->span(), 2);
  memory.views.drop_pages();
  block->swap_in();
  EXPECT_TRUE(holds(block->span(), 2));
  block.reset();
  EXPECT_EQ(memory.arena.in_use(), 0);
  EXPECT_EQ(file->in_use(), 0);
}

TEST_P(BlockTest, WritesAgainOnlyAfterAStore) {
  const auto block = filled(1);
  block->swap_out(*file);
  block->swap_in();
  EXPECT_TRUE(holds(block->span(), 1));
  EXPECT_EQ(block->swap_out(*file), 0);

  block->swap_in();
  fill(block->span(), 2);
  EXPECT_EQ(block->swap_out(*file), kSize);
  EXPECT_TRUE(holds(block->span(), 2));
}

TEST_P(BlockTest, AnExposedBlockTakesSystemCalls) {
  const auto block = filled(1);
  block->swap_out(*file);
  block->swap_in();
  block->expose();
  EXPECT_EQ(os::File::open_for_reading("/dev/zero").read_some(block->span()), kSize);
  EXPECT_EQ(block->swap_out(*file), kSize);
  EXPECT_EQ(block->span().data[512 + 1], std::byte{0});
}

// The race with the transfer is the point, and page protection, not a lock, orders it.
__attribute__((no_sanitize("thread"))) bool count_in(os::Span span, std::uint64_t expected) {
  for (Bytes at = 0; at < span.size; at += 256 * kKiB) {
    auto* word = reinterpret_cast<volatile std::uint64_t*>(span.data + at);
    if (*word != expected) return false;
    *word = expected + 1;
  }
  return true;
}

TEST_P(BlockTest, AnotherThreadSeesEveryStoreWhileItMoves) {
  const auto block = filled(1);
  std::memset(block->span().data, 0, kSize);
  std::atomic<bool> stop = false;
  std::thread counter([&] {
    for (std::uint64_t count = 0; !stop; ++count) ASSERT_TRUE(count_in(block->span(), count));
  });
  for (int round = 0; round < 30; ++round) {
    if (round == 15) block->expose();
    block->swap_out(*file);
    memory.views.drop_pages();
    block->swap_in();
  }
  stop = true;
  counter.join();
}

TEST_P(BlockTest, AdoptsForeignMemoryInPlace) {
  Frames foreign = PageArena().take(kSize);
  const os::Span inside = foreign.span().part(512, kSize - 1024);
  fill(foreign.span(), 1);
  {
    const auto block = PageBlock::adopt(memory, inside);
    block->swap_out(*file);
    EXPECT_EQ(resident_bytes(foreign.span()), 2 * os::page_size());
    block->swap_in();
    block->swap_out(*file);
    EXPECT_TRUE(holds(foreign.span(), 1));
    EXPECT_TRUE(block->restore_foreign());
  }
  const auto next = filled(2);
  next->swap_out(*file);
  fill(foreign.span(), 3);
  EXPECT_TRUE(holds(next->span(), 2));
  EXPECT_EQ(memory.arena.in_use(), 0);
}

TEST_P(BlockTest, SurvivesShortTransfers) {
  const auto block = filled(1);
  {
    const Fault fault(os::Call::kWrite, os::kShortTransfer, 0, 5);
    block->swap_out(*file);
  }
  const Fault fault(os::Call::kRead, os::kShortTransfer, 0, 5);
  block->swap_in();
  EXPECT_TRUE(holds(block->span(), 1));
}

TEST_P(BlockTest, LosesNothingWhicheverCallFails) {
  using enum os::Call;
  for (const os::Call call : {kMap, kMapFile, kMove, kProtect, kAllocate, kRead, kWrite}) {
    for (int skip = 0, struck = 1; struck != 0; ++skip) {
      SCOPED_TRACE(testing::Message() << "call " << static_cast<int>(call) << " after " << skip);
      const auto fresh = std::make_shared<SpillFile>(kFolder);
      auto block = filled(1);
      bool resident = true;
      {
        const Fault fault(call, call == kAllocate ? ENOSPC : EIO, skip, 1);
        try {
          for (int move = 0; move < 3; ++move, resident = !resident) {
            resident ? block->swap_out(*fresh) : block->swap_in();
          }
        } catch (const std::runtime_error&) {
          EXPECT_TRUE(Fault::struck());
        }
        struck = Fault::struck() ? 1 : 0;
      }
      ASSERT_TRUE(holds(block->span(), 1));
      ASSERT_EQ(memory.arena.in_use(), resident ? kSize : 0);
      fill(block->span(), 2);
      resident ? block->swap_out(*fresh) : block->swap_in();
      ASSERT_TRUE(holds(block->span(), 2));
      block.reset();
      ASSERT_EQ(fresh->in_use() + memory.arena.in_use(), 0);
    }
  }
}

TEST_P(BlockTest, AChildKeepsItsViewAndItsSpaceUntilItEnds) {
  auto block = filled(1);
  block->swap_out(*file);
  std::array<int, 2> pipe_ends{};
  ASSERT_EQ(pipe(pipe_ends.data()), 0);
  block->prepare_fork(false);
  file->before_fork();
  const pid_t child = fork();
  file->after_fork(child == 0);
  if (child == 0) {
    char signal = 0;
    _exit(read(pipe_ends[0], &signal, 1) == 1 && holds(block->span(), 1) ? 0 : 1);
  }
  fill(block->span(), 2);
  memory.views.drop_pages();
  block->swap_in();
  EXPECT_TRUE(holds(block->span(), 2));
  block->swap_out(*file);
  block.reset();
  file->shrink();

  int status = -1;
  ASSERT_EQ(write(pipe_ends[1], "!", 1), 1);
  waitpid(child, &status, 0);
  EXPECT_EQ(status, 0);
  const Fault no_growth(os::Call::kAllocate, ENOSPC);
  const Extent first = file->reserve(kSize);
  EXPECT_NO_THROW(file->reserve(kSize));
}

TEST_P(BlockTest, APrivateViewIsSharedAgainWithItsStores) {
  for (const bool stored : {false, true}) {
    auto block = filled(1);
    block->swap_out(*file);
    block->prepare_fork(true);
    if (stored) fill(block->span(), 2);
    const std::int64_t writes = file->copies().writes;
    block->share_view();
    EXPECT_FALSE(block->view_is_private());
    EXPECT_EQ(file->copies().writes > writes, stored);
    EXPECT_EQ(file->in_use(), kSize);
    block->swap_in();
    EXPECT_TRUE(holds(block->span(), stored ? 2 : 1));
  }
}

TEST_P(BlockTest, AStoreThatTheDiskHasNoRoomForGoesToRam) {
  auto block = filled(1);
  block->swap_out(*file);
  // What the kernel sends for such a store.
  siginfo_t fault{};
  fault.si_signo = SIGBUS;
  fault.si_code = BUS_ADRERR;
  fault.si_addr = block->span().data + kMiB;
  ASSERT_EQ(syscall(SYS_rt_tgsigqueueinfo, getpid(), syscall(SYS_gettid), SIGBUS, &fault), 0);
  EXPECT_TRUE(block->view_is_private());
  EXPECT_TRUE(holds(block->span(), 1));
  fill(block->span(), 2);
  memory.views.drop_pages();
  {
    const Fault full(os::Call::kWrite, ENOSPC);
    block->share_view();
  }
  EXPECT_TRUE(block->view_is_private());
  block->swap_in();
  block->swap_out(*file);
  EXPECT_TRUE(holds(block->span(), 2));
}

TEST(SpillFile, AStrideHoldsTheLargestFolioOfEachPageSize) {
  EXPECT_EQ(largest_folio(4 * kKiB), 2 * kMiB);
  EXPECT_EQ(largest_folio(16 * kKiB), 32 * kMiB);
  EXPECT_EQ(largest_folio(64 * kKiB), 128 * kMiB);
}

INSTANTIATE_TEST_SUITE_P(Fallbacks, BlockTest,
                         testing::Values(nullptr, &os::Features::dontunmap, &os::Features::populate,
                                         &os::Features::huge_pages, &os::Features::direct_io,
                                         &os::Features::tmpfile, &os::Features::fallocate));

TEST(SpillFile, FallsBackWhenDirectWritesAreRefused) {
  const Fault fault(os::Call::kWrite, EINVAL, 0, 1);
  EXPECT_FALSE(SpillFile(kFolder).direct());
}

TEST(SpillFile, GivesUnusedSpaceBackWhenTheDiskIsFull) {
  const auto file = std::make_shared<SpillFile>(kFolder);
  file->reserve(kMiB);
  const Fault once(os::Call::kAllocate, ENOSPC, 0, 1);
  EXPECT_NO_THROW(file->reserve(kSize));
  EXPECT_TRUE(Fault::struck());
}

TEST(SpillFile, NamesTheFolderAndTheCause) {
  try {
    const SpillFile file("/no/such/folder");
    FAIL();
  } catch (const SpillError& error) {
    EXPECT_EQ(error.code(), ENOENT);
    EXPECT_NE(std::string(error.what()).find("/no/such/folder: No such file"), std::string::npos);
  }
}

}  // namespace
}  // namespace ebbtide
