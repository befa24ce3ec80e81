#include "backends/cpu/pages/disk_link.h"

#include <sys/stat.h>
#include <sys/wait.h>

#include <filesystem>
#include <random>

#include "base/errors.h"
#include "support.h"

namespace ebbtide {
namespace {

constexpr Bytes kSmall = 68 * kKiB;
constexpr Seconds kForever = 1e6;  // so that only a wait or a full batch starts a copy

Bytes group_of(PageBlock& block) { return block.extent() ? block.extent()->group() : -1; }
constexpr auto kInOrder = WorkQueue::Urgency::kInOrder;

// Counts the system's reads and writes.
class Calls {
 public:
  Calls() {
    reads = writes = 0;
    os::set_fault_hook([](os::Call call) {
      if (call == os::Call::kRead) ++reads;
      if (call == os::Call::kWrite) ++writes;
      return 0;
    });
  }
  ~Calls() { os::set_fault_hook(nullptr); }

  static inline std::atomic<int> reads, writes;
};

// Of the one spill file that is open.
Bytes space_on_disk() {
  for (const auto& entry : std::filesystem::directory_iterator("/proc/self/fd")) {
    struct stat status {};
    const bool ours = read_symlink(entry).parent_path() == std::filesystem::current_path();
    if (ours && stat(entry.path().c_str(), &status) == 0 && status.st_nlink == 0) {
      return status.st_blocks * 512;
    }
  }
  throw std::logic_error("no spill file is open");
}

// The parameter turns one kernel feature off.
class GroupTest : public testing::TestWithParam<bool os::Features::*> {
 protected:
  GroupTest() {
    if (GetParam() != nullptr) os::features().*GetParam() = false;
    memory.arena.set_cap(16 * kMiB);
    open();
  }
  ~GroupTest() override { os::features() = features_; }

  void open(const DiskCaps& caps = {}, Seconds linger = kForever) {
    blocks.clear();
    file = std::make_shared<SpillFile>(kFolder, caps);
    link = std::make_unique<DiskLink>(file, linger);
  }

  // Each holds its index as its seed.
  void add(int count, Bytes size = kSmall) {
    for (int i = 0; i < count; ++i) {
      blocks.push_back(PageBlock::allocate(memory, size));
      fill(blocks.back()->span(), blocks.size() - 1);
    }
  }

  std::vector<CompletionPtr> start(bool out, std::size_t first = 0) {
    std::vector<CompletionPtr> events;
    for (std::size_t i = first; i < blocks.size(); ++i) {
      if (!blocks[i]) continue;
      events.push_back(out ? link->swap_out(*blocks[i]) : link->swap_in(*blocks[i], kInOrder));
    }
    return events;
  }
  void all_out(std::size_t first = 0) {
    for (const CompletionPtr& event : start(true, first)) event->wait();
  }
  void all_in() {
    for (const CompletionPtr& event : start(false)) event->wait();
  }

  bool intact() const {
    for (std::size_t i = 0; i < blocks.size(); ++i) {
      if (blocks[i] && !holds(blocks[i]->span(), i)) return false;
    }
    return true;
  }

  const os::Features features_ = os::features();
  Memory memory;
  std::shared_ptr<SpillFile> file;
  std::vector<std::unique_ptr<PageBlock>> blocks;
  std::unique_ptr<DiskLink> link;
};

TEST_P(GroupTest, SmallBlocksShareOneWriteAndOneRead) {
  add(20);
  const Calls calls;
  all_out();
  EXPECT_EQ(memory.arena.in_use(), 0);
  EXPECT_TRUE(intact());
  std::vector<CompletionPtr> loads;
  for (int i = 19; i >= 0; --i) loads.push_back(link->swap_in(*blocks[i], kInOrder));
  for (const CompletionPtr& load : loads) load->wait();
  EXPECT_TRUE(intact());
  all_out();  // clean
  EXPECT_EQ(Calls::writes, 1);
  EXPECT_EQ(Calls::reads, 1);
  EXPECT_EQ(link->copies().writes + link->copies().reads, 2);
  EXPECT_EQ(link->outbound().transfers, 40);
  EXPECT_EQ(link->outbound().bytes, 20 * kSmall);
  EXPECT_EQ(link->inbound().bytes, 20 * kSmall);
}

TEST_P(GroupTest, AGroupEndsAtAStrideAndALargeBlockGoesAlone) {
  add(8, 512 * kKiB);
  add(2, 1536 * kKiB);
  const Calls calls;
  all_out();
  EXPECT_EQ(Calls::writes, 4);
  all_in();
  EXPECT_EQ(Calls::reads, 4);
  EXPECT_TRUE(intact());
}

TEST_P(GroupTest, AMemberIsWithdrawnLoadedOrFreedAlone) {
  add(8);
  const std::vector<CompletionPtr> writes = start(true);
  EXPECT_TRUE(writes[0]->cancel());
  writes[7]->wait();
  EXPECT_EQ(memory.arena.in_use(), kSmall);
  link->swap_in(*blocks[1], WorkQueue::Urgency::kUrgent)->wait();
  EXPECT_EQ(memory.arena.in_use(), 2 * kSmall);
  blocks[4].reset();
  EXPECT_EQ(file->in_use(), 6 * kSmall);
  const Calls calls;
  for (const CompletionPtr& load : start(false, 2)) load->wait();
  EXPECT_EQ(Calls::reads, 2);
  EXPECT_TRUE(intact());
}

// Were the freed member's place written again, the dirty folio would be written back over it.
TEST_P(GroupTest, AStoreThroughOneMembersMappingHarmsNoOtherBlock) {
  add(8);
  all_out();
  EXPECT_TRUE(intact());
  fill(blocks[2]->span(), 102);
  link->swap_in(*blocks[3], kInOrder)->wait();
  fill(blocks[3]->span(), 103);
  link->swap_out(*blocks[3])->wait();
  EXPECT_NE(group_of(*blocks[3]), group_of(*blocks[2]));
  blocks[0].reset();
  add(4);
  all_out(8);
  EXPECT_NE(group_of(*blocks[8]), group_of(*blocks[2]));
  all_in();
  for (const int changed : {2, 3}) {
    EXPECT_TRUE(holds(blocks[changed]->span(), 100 + changed));
    blocks[changed].reset();
  }
  EXPECT_TRUE(intact());
}

TEST_P(GroupTest, SurvivesShortTransfersAcrossMembers) {
  add(4);
  {
    const Fault fault(os::Call::kWrite, os::kShortTransfer, 0, 40);
    all_out();
  }
  const Fault fault(os::Call::kRead, os::kShortTransfer, 0, 40);
  all_in();
  EXPECT_TRUE(intact());
}

TEST_P(GroupTest, LosesNothingWhicheverCallFails) {
  using enum os::Call;
  for (const os::Call call : {kMap, kMapFile, kMove, kProtect, kAllocate, kRead, kWrite}) {
    // With two failures, a member's own copy fails after the group's.
    for (int round = 0, struck = 1; struck != 0; ++round) {
      SCOPED_TRACE(testing::Message() << "call " << static_cast<int>(call) << ", round " << round);
      open();
      add(3);
      std::vector<bool> resident(3, true);
      const auto move = [&](bool out) {
        std::vector<CompletionPtr> events(3);
        for (int i = 0; i < 3; ++i) {
          if (resident[i] != out) continue;
          events[i] = out ? link->swap_out(*blocks[i]) : link->swap_in(*blocks[i], kInOrder);
        }
        int failures = 0;
        for (int i = 0; i < 3; ++i) {
          try {
            if (events[i]) events[i]->wait();
            resident[i] = !out;
          } catch (const std::runtime_error&) {
            ++failures;
          }
        }
        return failures;
      };
      {
        const int count = 1 + round % 2;
        const Fault fault(call, call == kAllocate ? ENOSPC : EIO, round / 2, count);
        const int failures = move(true);
        EXPECT_LE(failures + move(false), count);
        struck = Fault::struck() ? 1 : 0;
      }
      ASSERT_TRUE(intact());
      ASSERT_EQ(memory.arena.in_use(), std::count(resident.begin(), resident.end(), true) * kSmall);
      ASSERT_EQ(move(true), 0);
      ASSERT_EQ(move(false), 0);
      ASSERT_TRUE(intact());
      blocks.clear();
      ASSERT_EQ(file->in_use() + memory.arena.in_use(), 0);
    }
  }
}

TEST_P(GroupTest, TheMembersThatFitUnderTheCapGoAndTheRestFail) {
  open({.space = 3 * kSmall});
  add(4);
  const std::vector<CompletionPtr> writes = start(true);
  EXPECT_THROW(writes[3]->wait(), SpillError);
  for (int i = 0; i < 3; ++i) EXPECT_NO_THROW(writes[i]->wait());
  EXPECT_EQ(memory.arena.in_use(), kSmall);
  EXPECT_TRUE(intact());
}

TEST_P(GroupTest, DeadMembersGiveTheirSpaceBackUnderACap) {
  if (!os::features().fallocate) GTEST_SKIP() << "space is given back only where it is reserved";
  constexpr Bytes kCap = 3 * kMiB;
  open({.space = kCap});
  for (std::size_t first = 0; first < 160; first += 16) {
    add(16);
    all_out(first);
    ASSERT_LE(space_on_disk(), kCap + 64 * kKiB);  // the file system's own index counts too
    for (std::size_t i = first; i < first + 16; ++i) {
      if (i % 8 != 3) blocks[i].reset();
    }
  }
  all_in();
  EXPECT_TRUE(intact());
}

TEST_P(GroupTest, ABandwidthCapMakesGroupsSmaller) {
  open({.bandwidth = 100.0 * 4 * kSmall});
  add(12);
  const Calls calls;
  all_out();
  EXPECT_EQ(Calls::writes, 3);
  EXPECT_TRUE(intact());
}

TEST_P(GroupTest, AChildKeepsItsViewOfAGroup) {
  add(6);
  all_out();
  blocks[0].reset();
  std::array<int, 2> pipe_ends{};
  ASSERT_EQ(pipe(pipe_ends.data()), 0);
  for (int i = 1; i < 6; ++i) blocks[i]->prepare_fork(false);
  file->before_fork();
  const pid_t child = fork();
  file->after_fork(child == 0);
  if (child == 0) {
    char signal = 0;
    _exit(read(pipe_ends[0], &signal, 1) == 1 && intact() ? 0 : 1);
  }
  const Bytes shared = group_of(*blocks[1]);
  fill(blocks[2]->span(), 102);
  all_in();
  EXPECT_TRUE(holds(blocks[2]->span(), 102));
  all_out();
  EXPECT_NE(group_of(*blocks[2]), shared);
  // An unchanged one leaves with no write, and the child must not see its later stores.
  EXPECT_EQ(group_of(*blocks[1]), shared);
  fill(blocks[1]->span(), 101);

  int status = -1;
  EXPECT_EQ(write(pipe_ends[1], "!", 1), 1);
  waitpid(child, &status, 0);
  EXPECT_EQ(status, 0);
  blocks.clear();
  const Extent rewritten = file->reserve(kSmall);  // the changed one's place was never the child's
  EXPECT_EQ(file->reserve(kSmall).group(), shared);
}

TEST_P(GroupTest, KeepsEveryByteUnderRandomUseByTwoThreads) {
  open({.space = 16 * kMiB}, 200e-6);
  struct Subject {
    std::unique_ptr<PageBlock> block;
    CompletionPtr event;
    std::uint64_t seed = 0;
    bool resident = true;
  };
  const auto use = [&](std::uint64_t seed) {
    std::mt19937_64 random(seed);
    std::vector<Subject> subjects(40);
    for (int turn = 0; turn < 1500; ++turn) {
      Subject& one = subjects[random() % subjects.size()];
      if (const CompletionPtr event = std::move(one.event)) {
        if (random() % 2 != 0 || !event->cancel()) one.resident = !one.resident;
        event->wait();
      }
      if (one.block && (one.resident || random() % 8 == 0)) {
        ASSERT_TRUE(holds(one.block->span(), one.seed));
      }
      const auto action = one.block ? random() % 10 : 0;
      if (action == 0) {
        one.block = PageBlock::allocate(memory, (16 + random() % 32) * os::page_size());
        one.resident = true;
      }
      if (action <= 1) {
        if (one.resident) one.block->prepare_write();
        fill(one.block->span(), one.seed = random() % 1'000'000);
      } else if (one.resident) {
        one.event = link->swap_out(*one.block);
      } else {
        one.event = link->swap_in(*one.block, action == 2 ? WorkQueue::Urgency::kUrgent : kInOrder);
      }
    }
    for (const Subject& one : subjects) {
      if (one.event) one.event->wait();
      EXPECT_TRUE(!one.block || holds(one.block->span(), one.seed));
    }
  };
  std::thread other(use, 1);
  use(2);
  other.join();
  EXPECT_GT(link->copies().reads, 0);
  EXPECT_EQ(file->in_use() + memory.arena.in_use(), 0);
}

INSTANTIATE_TEST_SUITE_P(Fallbacks, GroupTest,
                         testing::Values(nullptr, &os::Features::dontunmap,
                                         &os::Features::direct_io, &os::Features::fallocate));

TEST(DiskProbe, ReportsAWriteOrAReadThatFails) {
  for (const os::Call call : {os::Call::kWrite, os::Call::kRead}) {
    // Past the calls that opening the file makes.
    const Fault fault(call, EIO, 3, 1);
    EXPECT_THROW(probe_disk(kFolder, 96 * kMiB), SpillError);
  }
}

}  // namespace
}  // namespace ebbtide
