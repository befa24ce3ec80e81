// Releasing a mapped file's pages while other threads store to them and reuse their addresses.
#include "backends/cpu/pages/mapped_files.h"

#include <sys/mman.h>
#include <unistd.h>

#include <cstdio>
#include <thread>

#include "support.h"

namespace ebbtide {
namespace {

class MappedFilesTest : public testing::Test {
 protected:
  static constexpr Bytes kSize = 8 * kMiB;

  MappedFilesTest() {
    const std::vector<char> ones(kSize, 1);
    EXPECT_EQ(pwrite(fileno(file.get()), ones.data(), kSize, 0), kSize);
  }

  volatile char* map(int access, int flags, void* address = nullptr) const {
    const int fd = (flags & MAP_ANONYMOUS) != 0 ? -1 : fileno(file.get());
    return static_cast<char*>(mmap(address, kSize, access, flags, fd, 0));
  }
  static os::Span span_of(volatile char* bytes) {
    return {reinterpret_cast<std::byte*>(const_cast<char*>(bytes)), kSize};
  }

  // Runs `work` on another thread, and releases pages for as long as that takes.
  template <typename Work>
  void release_during(Work work) {
    std::atomic<bool> done = false;
    std::thread worker([&] {
      work();
      done = true;
    });
    for (; !done; ++releases) files.release(process);
    worker.join();
  }

  // From `work`: lets the release in progress end, so that the next change meets a new one.
  void await_release() const {
    for (const int seen = releases; releases == seen;) std::this_thread::yield();
  }

  std::atomic<int> releases = 0;
  const std::unique_ptr<FILE, int (*)(FILE*)> file{std::tmpfile(), &std::fclose};
  const Bytes page = os::page_size();
  ProcessMemory process;
  SpillViews views;
  MappedFiles files{views};
};

TEST_F(MappedFilesTest, AStoreThatRacesWithAReleaseIsKept) {
  Bytes lost = 0;
  for (int round = 0; round < 20; ++round) {
    volatile char* const bytes = map(PROT_READ | PROT_WRITE, MAP_PRIVATE);
    files.begin_use(this, span_of(bytes), MappedFiles::Use::kRead);  // so that it is not paged out
    ASSERT_EQ(bytes[0], 1);
    files.release(process);
    EXPECT_EQ(os::absent_bytes(span_of(bytes)), kSize);
    release_during([&] {
      for (Bytes at = 0; at < kSize; at += page) bytes[at] = static_cast<char>(bytes[at] + 1);
    });
    for (Bytes at = 0; at < kSize; at += page) lost += bytes[at] != 2 ? 1 : 0;
    files.end_uses(this, nullptr);
    os::unmap(span_of(bytes));
  }
  EXPECT_EQ(lost, 0);
}

TEST_F(MappedFilesTest, MemoryThatReplacesAMappingKeepsItsContents) {
  volatile char* const bytes = map(PROT_READ, MAP_SHARED);
  void* const address = span_of(bytes).data;
  ASSERT_EQ(bytes[0], 1);
  files.release(process);
  EXPECT_EQ(os::absent_bytes(span_of(bytes)), kSize);
  int lost = 0;
  release_during([&] {
    for (int round = 0; round < 1000; ++round) {
      map(PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, address)[0] = 2;
      await_release();
      lost += bytes[0] != 2 ? 1 : 0;
      map(PROT_READ, MAP_SHARED | MAP_FIXED, address);
      await_release();
    }
  });
  os::unmap(span_of(bytes));
  EXPECT_EQ(lost, 0);
}

}  // namespace
}  // namespace ebbtide
