#include "os/os.h"

#include <fcntl.h>
#include <linux/fs.h>
#include <linux/magic.h>
#include <sys/file.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/statfs.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <climits>
#include <csignal>
#include <cstdlib>
#include <fstream>
#include <string_view>
#include <system_error>
#include <tuple>
#include <vector>

namespace ebbtide::os {
namespace {

// Newer than some C libraries' headers.
constexpr int kRemapDontUnmap = 4;
constexpr int kAdvisePageOut = 21;
constexpr int kAdvisePopulateRead = 22;
constexpr int kAdvisePopulateWrite = 23;

constexpr int kAnonymous = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;

std::atomic<FaultHook> fault_hook{nullptr};

int injected(Call call) {
  const FaultHook hook = fault_hook.load(std::memory_order_relaxed);
  return hook != nullptr ? hook(call) : 0;
}

// Sets errno as a failed call would.
bool fails(Call call) {
  const int code = injected(call);
  if (code > 0) errno = code;
  return code > 0;
}

[[noreturn]] void fail(const char* call, int code = errno) { throw Error(call, code); }

std::size_t length(Span span) { return static_cast<std::size_t>(span.size); }

int protection(Access access) {
  if (access == Access::kNone) return PROT_NONE;
  return access == Access::kRead ? PROT_READ : PROT_READ | PROT_WRITE;
}

Features probe() {
  const char* setting = std::getenv("EBBTIDE_DISABLE");  // NOLINT(concurrency-mt-unsafe)
  const std::string_view disabled = setting != nullptr ? setting : "";
  const auto allowed = [&](const char* name) { return disabled.find(name) == std::string::npos; };

  const Bytes page = page_size();
  const Span span = reserve(2 * page);
  map_anonymous(span);
  const Features found{
      .dontunmap = allowed("dontunmap") &&
                   try_move(span.part(0, page), span.data + page, Source::kLeaveReserved),
      .populate = allowed("populate") && madvise(span.data, page, kAdvisePopulateWrite) == 0,
      .huge_pages = allowed("huge_pages") && madvise(span.data, page, MADV_HUGEPAGE) == 0,
      .direct_io = allowed("direct_io"),
      .tmpfile = allowed("tmpfile"),
      .fallocate = allowed("fallocate"),
      .code_release = allowed("code_release"),
  };
  unmap(span);
  return found;
}

template <typename Function>
void transfer(Call call, const char* name, Spans spans, Bytes offset, Function function) {
  for (Bytes done = 0, size = total_size(spans); done < size;) {
    const int fault = injected(call);
    if (fault > 0) fail(name, fault);
    std::vector<iovec> pieces;
    for (const Span span : slice(spans, done, fault == kShortTransfer ? page_size() : size)) {
      if (pieces.size() < IOV_MAX) pieces.push_back({span.data, length(span)});
    }
    const Bytes moved = function(pieces.data(), static_cast<int>(pieces.size()), offset + done);
    if (moved < 0 && errno == EINTR) continue;
    if (moved <= 0) fail(name, moved == 0 ? EIO : errno);
    done += moved;
  }
}

// btrfs honours the flag while the file is empty. Other file systems refuse it.
int without_copy_on_write(int fd) {
  int flags = 0;
  if (ioctl(fd, FS_IOC_GETFLAGS, &flags) != 0) return fd;
  flags = (flags | FS_NOCOW_FL) & ~FS_COMPR_FL;
  ioctl(fd, FS_IOC_SETFLAGS, &flags);
  return fd;
}

struct flock lock_request(short type, Bytes offset, Bytes size) {
  struct flock request {};
  request.l_type = type;
  request.l_whence = SEEK_SET;
  request.l_start = offset;
  request.l_len = size;
  return request;
}

}  // namespace

Bytes page_size() {
  static const Bytes size = sysconf(_SC_PAGESIZE);
  return size;
}

Bytes total_size(Spans spans) {
  Bytes sum = 0;
  for (const Span span : spans) sum += span.size;
  return sum;
}

std::vector<Span> slice(Spans spans, Bytes offset, Bytes size) {
  std::vector<Span> parts;
  for (const Span span : spans) {
    const Bytes skipped = std::min(offset, span.size);
    const Bytes taken = std::min(size, span.size - skipped);
    if (taken > 0) parts.push_back(span.part(skipped, taken));
    offset -= skipped;
    size -= taken;
  }
  return parts;
}

Features& features() {
  static Features found = probe();
  return found;
}

void set_fault_hook(FaultHook hook) { fault_hook = hook; }

Span reserve(Bytes size) {
  const Bytes padding = size >= kHugePage ? kHugePage : 0;
  if (fails(Call::kMap)) fail("mmap");
  void* mapped = mmap(nullptr, size + padding, PROT_NONE, kAnonymous, -1, 0);
  if (mapped == MAP_FAILED) fail("mmap");
  const Span padded{static_cast<std::byte*>(mapped), size + padding};
  const Bytes address = address_of(mapped);
  const Bytes before = padding > 0 ? round_up(address, kHugePage) - address : 0;
  unmap(padded.part(0, before));
  unmap(padded.part(before + size, padding - before));
  return padded.part(before, size);
}

void map_anonymous(Span span) {
  if (fails(Call::kMap) || mmap(span.data, length(span), PROT_READ | PROT_WRITE,
                                kAnonymous | MAP_FIXED, -1, 0) == MAP_FAILED) {
    fail("mmap");
  }
}

Span try_map_anonymous(Bytes size) noexcept {
  void* mapped = mmap(nullptr, size, PROT_READ | PROT_WRITE, kAnonymous, -1, 0);
  return mapped == MAP_FAILED ? Span{} : Span{static_cast<std::byte*>(mapped), size};
}

void map_nothing(Span span) {
  if (fails(Call::kMap) ||
      mmap(span.data, length(span), PROT_NONE, kAnonymous | MAP_FIXED, -1, 0) == MAP_FAILED) {
    fail("mmap");
  }
}

void prefer_huge_pages(Span span) {
  if (features().huge_pages && span.size >= kHugePage) {
    madvise(span.data, length(span), MADV_HUGEPAGE);
  }
}

void populate(Span span) {
  if (features().populate && madvise(span.data, length(span), kAdvisePopulateWrite) == 0) return;
  for (Bytes offset = 0; offset < span.size; offset += page_size()) {
    // Atomic, so that it cannot undo another thread's store.
    auto* byte = reinterpret_cast<volatile unsigned char*>(span.data + offset);
    unsigned char zero = 0;
    __atomic_compare_exchange_n(byte, &zero, 0, false, __ATOMIC_RELAXED, __ATOMIC_RELAXED);
  }
}

Bytes resident_bytes(Span span) {
  std::vector<unsigned char> pages(span.size / page_size());
  if (mincore(span.data, length(span), pages.data()) != 0) return span.size;
  return std::ranges::count_if(pages, [](auto page) { return (page & 1U) != 0; }) * page_size();
}

void try_fault_in(Span span, Access access) noexcept {
  madvise(span.data, length(span),
          access == Access::kRead ? kAdvisePopulateRead : kAdvisePopulateWrite);
}

Span whole_pages(Span span) {
  const Bytes before = address_of(span.data) % page_size();
  return {span.data - before, round_up(span.size + before, page_size())};
}

void unmap(Span span) noexcept {
  if (span.size > 0) munmap(span.data, length(span));
}

bool try_protect(Span span, Access access) noexcept {
  return !fails(Call::kProtect) && mprotect(span.data, length(span), protection(access)) == 0;
}

void protect(Span span, Access access) {
  if (!try_protect(span, access)) fail("mprotect");
}

bool try_move(Span from, std::byte* to, Source source) noexcept {
  const int flags =
      MREMAP_MAYMOVE | MREMAP_FIXED | (source == Source::kLeaveReserved ? kRemapDontUnmap : 0);
  return !fails(Call::kMove) &&
         mremap(from.data, length(from), length(from), flags, to) != MAP_FAILED;
}

void drop_pages(Span span, Sharing sharing) noexcept {
  // MADV_DONTNEED would throw away what was written to a private mapping.
  madvise(span.data, length(span), sharing == Sharing::kShared ? MADV_DONTNEED : kAdvisePageOut);
}

File File::create_unnamed(const std::string& folder) {
  if (features().tmpfile) {
    const int fd = open(folder.c_str(), O_TMPFILE | O_EXCL | O_RDWR | O_CLOEXEC, 0600);
    if (fd >= 0) return File(without_copy_on_write(fd));
  }
  std::string path = folder + "/ebbtide-XXXXXX";
  const int fd = mkostemp(path.data(), O_CLOEXEC);
  if (fd < 0) fail("open");
  File file(without_copy_on_write(fd));
  if (unlink(path.c_str()) != 0) fail("unlink");
  return file;
}

File File::create_in_memory() {
  const int fd = memfd_create("ebbtide", MFD_CLOEXEC);
  if (fd < 0) fail("memfd_create");
  return File(fd);
}

File File::open_for_reading(const std::string& path) {
  const int fd = open(path.c_str(), O_RDONLY | O_CLOEXEC);
  if (fd < 0) fail(path.c_str());
  return File(fd);
}

File::~File() {
  if (fd_ >= 0) close(fd_);
}

File File::reopen() const { return open_for_reading("/proc/self/fd/" + std::to_string(fd_)); }

bool File::try_set_direct(bool direct) const {
  return fcntl(fd_, F_SETFL, direct ? O_DIRECT : 0) == 0;
}

bool File::allocate(Bytes offset, Bytes size) const {
  if (!features().fallocate) return false;
  while (fails(Call::kAllocate) || fallocate(fd_, 0, offset, size) != 0) {
    if (errno == EOPNOTSUPP) return false;
    if (errno != EINTR) fail("fallocate");
  }
  return true;
}

void File::clear() const noexcept { std::ignore = ftruncate(fd_, 0); }

void File::punch(Bytes offset, Bytes size) const noexcept {
  std::ignore = fallocate(fd_, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, offset, size);
}

void File::write(Spans from, Bytes offset) const {
  transfer(Call::kWrite, "write", from, offset, [&](const iovec* pieces, int count, Bytes at) {
    return pwritev(fd_, pieces, count, at);
  });
}

void File::read(Spans to, Bytes offset) const {
  transfer(Call::kRead, "read", to, offset, [&](const iovec* pieces, int count, Bytes at) {
    return preadv(fd_, pieces, count, at);
  });
}

Bytes File::read_some(Span to) const {
  const Bytes size = pread(fd_, to.data, length(to), 0);
  if (size < 0) fail("read");
  return size;
}

void File::flush(Bytes offset, Bytes size) const {
  constexpr unsigned kAll =
      SYNC_FILE_RANGE_WAIT_BEFORE | SYNC_FILE_RANGE_WRITE | SYNC_FILE_RANGE_WAIT_AFTER;
  // On overlayfs that call succeeds, and misses the underlying file. Direct I/O flushes by itself.
  struct statfs system {};
  const bool misses = fstatfs(fd_, &system) == 0 && system.f_type == OVERLAYFS_SUPER_MAGIC &&
                      (fcntl(fd_, F_GETFL) & O_DIRECT) == 0;
  if (!misses && sync_file_range(fd_, offset, size, kAll) == 0) return;
  const bool unsupported = misses || errno == ENOSYS || errno == EINVAL;
  if (!unsupported || fdatasync(fd_) != 0) fail("flush");
}

void File::drop_cache(Bytes offset, Bytes size) const noexcept {
  posix_fadvise(fd_, offset, size, POSIX_FADV_DONTNEED);
}

void File::map(Span at, Bytes offset, Sharing sharing, Access access) const {
  if (!try_map(at, offset, sharing, access)) fail("mmap");
}

bool File::try_map(Span at, Bytes offset, Sharing sharing, Access access) const noexcept {
  const int flags =
      MAP_FIXED | (sharing == Sharing::kShared ? MAP_SHARED : MAP_PRIVATE | MAP_NORESERVE);
  return !fails(Call::kMapFile) &&
         mmap(at.data, length(at), protection(access), flags, fd_, offset) != MAP_FAILED;
}

void File::lock_shared(Bytes offset, Bytes size) const {
  struct flock request = lock_request(F_RDLCK, offset, size);
  if (fcntl(fd_, F_OFD_SETLK, &request) == 0) return;
  if (errno != EINVAL || flock(fd_, LOCK_SH) != 0) fail("fcntl");
}

bool File::locked_by_another(Bytes offset, Bytes size) const noexcept {
  struct flock request = lock_request(F_WRLCK, offset, size);
  if (fcntl(fd_, F_OFD_GETLK, &request) == 0) return request.l_type != F_UNLCK;
  return errno != EINVAL || flock(fd_, LOCK_EX | LOCK_NB) != 0 || flock(fd_, LOCK_UN) != 0;
}

// The kernel's notice is a signal, by default one that ends the process. SIGURG is ignored by
// default, and with no owner even that is not sent.
bool File::try_lease() const noexcept {
  return fcntl(fd_, F_SETSIG, SIGURG) == 0 && fcntl(fd_, F_SETLEASE, F_RDLCK) == 0 &&
         fcntl(fd_, F_SETOWN, 0) == 0;
}

bool File::is_lease_undisturbed() const noexcept { return fcntl(fd_, F_GETLEASE) == F_RDLCK; }

void File::release_lease() const noexcept { fcntl(fd_, F_SETLEASE, F_UNLCK); }

std::optional<Bytes> data_limit() {
  rlimit limit{};
  if (getrlimit(RLIMIT_DATA, &limit) != 0 || limit.rlim_cur == RLIM_INFINITY) return std::nullopt;
  return static_cast<Bytes>(limit.rlim_cur);
}

int max_mappings() {
  static const int count = [] {
    int value = 0;
    return std::ifstream("/proc/sys/vm/max_map_count") >> value ? value : 65530;
  }();
  return count;
}

Seconds thread_time() noexcept {
  timespec time{};
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
  return static_cast<Seconds>(time.tv_sec) + 1e-9 * static_cast<Seconds>(time.tv_nsec);
}

void sleep_briefly() noexcept {
  const int saved_errno = errno;
  const timespec delay{.tv_sec = 0, .tv_nsec = 20'000};
  syscall(SYS_clock_nanosleep, CLOCK_MONOTONIC, 0, &delay, nullptr);
  errno = saved_errno;
}

}  // namespace ebbtide::os
