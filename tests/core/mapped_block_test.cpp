#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include "backends/cpu/pages/page_block.h"
#include "support.h"

namespace ebbtide {
namespace {

// A block over a private mapping of a file that holds pattern 1.
class MappedBlockTest : public testing::Test {
 protected:
  static constexpr Bytes kFileSize = 3 * kMiB;

  void SetUp() override {
    std::string name = std::string(kFolder) + "/mapped-XXXXXX";
    descriptor_ = mkstemp(name.data());
    ASSERT_GE(descriptor_, 0);
    unlink(name.c_str());
    ASSERT_EQ(ftruncate(descriptor_, kFileSize), 0);
    original = map(MAP_SHARED);
    fill(original, 1);
    mapping = map(MAP_PRIVATE);
    block = PageBlock::adopt_mapped(memory, mapping);
    block->populate();
  }

  void TearDown() override {
    block.reset();
    EXPECT_EQ(memory.arena.in_use(), 0);
    os::unmap(mapping);
    os::unmap(original);
    close(descriptor_);
  }

  Memory memory;
  std::shared_ptr<SpillFile> file = std::make_shared<SpillFile>(kFolder);
  os::Span original;
  os::Span mapping;
  std::unique_ptr<PageBlock> block;

 private:
  os::Span map(int sharing) const {
    void* data = mmap(nullptr, kFileSize, PROT_READ | PROT_WRITE, sharing, descriptor_, 0);
    return {static_cast<std::byte*>(data), kFileSize};
  }

  int descriptor_ = -1;
};

TEST_F(MappedBlockTest, LeavesAndReturnsWithNoWrite) {
  EXPECT_EQ(memory.arena.in_use(), kFileSize);
  EXPECT_EQ(block->swap_out(*file), 0);
  EXPECT_EQ(os::absent_bytes(mapping), kFileSize);
  EXPECT_EQ(memory.arena.in_use(), 0);
  EXPECT_EQ(file->in_use(), 0);

  block->swap_in();
  EXPECT_EQ(os::absent_bytes(mapping), 0);
  EXPECT_TRUE(holds(mapping, 1));
}

TEST_F(MappedBlockTest, AStoreGoesToTheSpillFileAndNotToItsOwn) {
  fill(mapping, 2);
  EXPECT_EQ(block->swap_out(*file), kFileSize);
  EXPECT_EQ(os::absent_bytes(mapping), kFileSize);
  block->swap_in();
  EXPECT_TRUE(holds(mapping, 2));
  EXPECT_TRUE(holds(original, 1));
}

TEST_F(MappedBlockTest, AStoreWhileItIsAwaySurvivesShedding) {
  block->swap_out(*file);
  fill(mapping, 2);
  memory.views.drop_pages();
  EXPECT_TRUE(holds(mapping, 2));
  block->swap_in();
  EXPECT_EQ(block->swap_out(*file), kFileSize);
  EXPECT_TRUE(holds(mapping, 2));
}

TEST_F(MappedBlockTest, ItsStoresOutliveItInAnExtent) {
  fill(mapping, 2);
  const std::optional<Extent> extent = block->leave_mapping(file.get());
  block.reset();
  EXPECT_TRUE(extent.has_value());
  EXPECT_EQ(os::absent_bytes(mapping), kFileSize);
  EXPECT_TRUE(holds(mapping, 2));
}

TEST_F(MappedBlockTest, ItsStoresOutliveItInMemoryIfTheWriteFails) {
  fill(mapping, 2);
  const Fault fault(os::Call::kWrite, EIO);
  EXPECT_FALSE(block->leave_mapping(file.get()).has_value());
  block.reset();
  EXPECT_TRUE(holds(mapping, 2));
  fill(mapping, 3);
  EXPECT_TRUE(holds(mapping, 3));
}

TEST_F(MappedBlockTest, AnUnchangedOneDiesWithNoExtentAndNoPages) {
  EXPECT_FALSE(block->leave_mapping(nullptr).has_value());
  EXPECT_EQ(os::absent_bytes(mapping), kFileSize);
  EXPECT_TRUE(holds(mapping, 1));
}

}  // namespace
}  // namespace ebbtide
