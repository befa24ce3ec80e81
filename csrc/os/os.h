// Every system call on memory and files. A function that can fail throws os::Error,
// unless it returns whether it worked.
#pragma once

#include <cstddef>
#include <optional>
#include <span>
#include <string>
#include <system_error>
#include <utility>
#include <vector>

#include "base/units.h"

namespace ebbtide::os {

struct Error : std::system_error {
  Error(const char* call, int code) : std::system_error(code, std::generic_category(), call) {}
};

inline constexpr Bytes kHugePage = 2 * kMiB;
Bytes page_size();

inline Bytes address_of(const void* pointer) { return reinterpret_cast<std::intptr_t>(pointer); }

struct Span {
  std::byte* data = nullptr;
  Bytes size = 0;

  std::byte* end() const { return data + size; }
  bool overlaps(Span other) const { return data < other.end() && other.data < end(); }
  Span part(Bytes offset, Bytes length) const { return {data + offset, length}; }
};

// Pieces of memory that are read or written as one sequence of bytes.
using Spans = std::span<const Span>;
Bytes total_size(Spans spans);
// The sequence's bytes from `offset` on, at most `size` of them.
std::vector<Span> slice(Spans spans, Bytes offset, Bytes size);

// What the kernel offers, probed once. Each has a fallback, which naming it in EBBTIDE_DISABLE
// forces. The file features are tried again on each spill folder.
struct Features {
  bool dontunmap = true;
  bool populate = true;
  bool huge_pages = true;
  bool direct_io = true;
  bool tmpfile = true;
  bool fallocate = true;
  bool code_release = true;
};
Features& features();

// For tests: the hook is asked before each call below, and returns 0, an errno or kShortTransfer.
enum class Call { kMap, kMapFile, kMove, kProtect, kAllocate, kRead, kWrite };
inline constexpr int kShortTransfer = -1;
using FaultHook = int (*)(Call);
void set_fault_hook(FaultHook hook);

enum class Access { kNone, kRead, kReadWrite };

// Addresses with nothing behind them. A span of a huge page or more starts on one.
Span reserve(Bytes size);
// Replaces the span with zeroed memory that is not resident yet.
void map_anonymous(Span span);
// Such memory at any address. Empty if the system refuses.
Span try_map_anonymous(Bytes size) noexcept;
// Replaces the span with addresses that have nothing behind them.
void map_nothing(Span span);
// Asks for huge pages, where they fit.
void prefer_huge_pages(Span span);
// Makes the span resident. Its contents are kept.
void populate(Span span);
// For memory of any kind, which is about to be read or written. Does nothing where it cannot.
void try_fault_in(Span span, Access access) noexcept;
// Of anonymous memory.
Bytes resident_bytes(Span span);
// Of any memory: the pages that this process has yet to fault in. 0 if the kernel will not say.
Bytes absent_bytes(Span span);
// Whether it lies in one private and writable mapping of a file.
bool maps_file_privately(Span span);
// Of such a mapping: whether no page has been stored to. False if the kernel will not say.
bool matches_its_file(Span span);
bool is_mapped(Span span) noexcept;  // its first page
// The pages that hold the span.
Span whole_pages(Span span);
void unmap(Span span) noexcept;
[[nodiscard]] bool try_protect(Span span, Access access) noexcept;  // async-signal-safe
void protect(Span span, Access access);

// Moves pages without copying them. `from` must lie in one mapping. Unless it is left reserved,
// any thread's next mmap may take its addresses.
enum class Source { kRelease, kLeaveReserved };
[[nodiscard]] bool try_move(Span from, std::byte* to, Source source) noexcept;

enum class Sharing { kShared, kPrivate };
// Takes a file mapping's pages out of the resident set. Their contents are kept.
void drop_pages(Span span, Sharing sharing) noexcept;

class File {
 public:
  // A file with no name, which vanishes however the process ends. Where the file system can, it is
  // overwritten in place, so that space which was reserved for it is enough.
  static File create_unnamed(const std::string& folder);
  // An empty file that belongs to no mounted file system.
  static File create_in_memory();
  static File open_for_reading(const std::string& path);
  File(File&& other) noexcept : fd_(std::exchange(other.fd_, -1)) {}
  File& operator=(File&&) = delete;
  ~File();

  // Another open file description of the same file, with locks of its own.
  File reopen() const;
  bool try_set_direct(bool direct) const;
  // False if the file system cannot reserve space.
  bool allocate(Bytes offset, Bytes size) const;
  void clear() const noexcept;
  // Gives the range's disk space back, where the file system can.
  void punch(Bytes offset, Bytes size) const noexcept;
  void write(Spans from, Bytes offset) const;
  void read(Spans to, Bytes offset) const;
  void write(Span from, Bytes offset) const { write(Spans(&from, 1), offset); }
  void read(Span to, Bytes offset) const { read(Spans(&to, 1), offset); }
  // The file from its start, as far as it fits.
  Bytes read_some(Span to) const;
  // Writes the range's dirty cached pages, and waits for them.
  void flush(Bytes offset, Bytes size) const;
  void drop_cache(Bytes offset, Bytes size) const noexcept;  // size 0: to the end
  void map(Span at, Bytes offset, Sharing sharing, Access access) const;
  // Async-signal-safe.
  [[nodiscard]] bool try_map(Span at, Bytes offset, Sharing sharing, Access access) const noexcept;
  // gVisor has no such locks on ranges, so there these two take the whole file.
  void lock_shared(Bytes offset, Bytes size) const;
  bool locked_by_another(Bytes offset, Bytes size) const noexcept;
  // Under a lease, whoever opens the file for writing waits until it is released, or for 45 s. It
  // fails for another user's file, for one that is open for writing, and on some file systems.
  [[nodiscard]] bool try_lease() const noexcept;
  // False once somebody is waiting.
  bool is_lease_undisturbed() const noexcept;
  void release_lease() const noexcept;

 private:
  explicit File(int fd) : fd_(fd) {}
  int fd_;
};

std::optional<Bytes> data_limit();  // RLIMIT_DATA
int max_mappings();
// The processor time that the calling thread has used.
Seconds thread_time() noexcept;
// For some tens of microseconds. Async-signal-safe. Unlike nanosleep, it is no cancellation point
// and leaves errno alone.
void sleep_briefly() noexcept;
// Returns the C allocator's free memory to the kernel.
void trim_heap() noexcept;
// Takes the libraries' code and constants out of the resident set. What is used again faults back.
void release_code() noexcept;

}  // namespace ebbtide::os
