#include "os/gate.h"

#include <pthread.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <cstdarg>
#include <limits>

#include "os/imports.h"
#include "os/threads.h"

namespace ebbtide::os::gate {
namespace {

// A signal handler may wait at the gate on a thread that is inside it, so closing must give up.
constexpr Seconds kLongestDrain = 0.02;
constexpr std::uint64_t kLogLength = 1U << 14U;

// Atomic, because a thread may lap one that is slow to write its entry.
struct LogEntry {
  std::atomic<std::byte*> data;
  std::atomic<Bytes> size;
  std::atomic<bool> maps_file;
};

// None of these has a destructor: the libraries' own destructors still pass the gate.
std::atomic<bool> is_closed{false};
std::atomic<int> calls_inside{0};
std::array<LogEntry, kLogLength> change_log;
std::atomic<std::uint64_t> changes_logged{0};
std::atomic<std::uint64_t> changes_read{0};
std::uint64_t installation_count = 0;

// A constant would be filled in by the loader, and so be replaced like any other import.
template <typename Function>
Function* read_at_load(Function* function) noexcept {
  Function* volatile address = function;
  return address;
}

auto* const real_mmap = read_at_load(&mmap);
auto* const real_mmap64 = read_at_load(&mmap64);
auto* const real_munmap = read_at_load(&munmap);
auto* const real_mremap = read_at_load(&mremap);
auto* const real_mprotect = read_at_load(&mprotect);

// One call's way through the gate. Async-signal-safe, and safe inside malloc.
class Passage {
 public:
  Passage() noexcept {
    for (++calls_inside; is_closed; ++calls_inside) {
      --calls_inside;
      while (is_closed) sleep_briefly();
    }
  }
  Passage(const Passage&) = delete;
  Passage& operator=(const Passage&) = delete;
  ~Passage() { --calls_inside; }

  // After the system call, so that whoever has read the log up to here also sees its effect.
  static void log(void* address, std::size_t size, bool maps_file = false) noexcept {
    LogEntry& entry = change_log[changes_logged++ % kLogLength];
    entry.data = static_cast<std::byte*>(address);
    entry.size = static_cast<Bytes>(std::min<std::size_t>(size, kUnlimited));
    entry.maps_file = maps_file;
  }
};

template <auto* Real>
void* gated_mmap(void* address, std::size_t size, int access, int flags, int fd,
                 off_t offset) noexcept {
  const bool replaces = (flags & MAP_FIXED) != 0;
  if (!replaces && (flags & MAP_ANONYMOUS) != 0) {
    return (*Real)(address, size, access, flags, fd, offset);
  }
  const Passage passage;
  void* const mapped = (*Real)(address, size, access, flags, fd, offset);
  if (replaces || mapped != MAP_FAILED) Passage::log(replaces ? address : mapped, size, !replaces);
  return mapped;
}

int gated_munmap(void* address, std::size_t size) noexcept {
  const Passage passage;
  const int result = real_munmap(address, size);
  Passage::log(address, size);
  return result;
}

// NOLINTNEXTLINE(cert-dcl50-cpp): the signature is mremap's
void* gated_mremap(void* from, std::size_t old_size, std::size_t size, int flags, ...) noexcept {
  void* to = nullptr;
  if ((flags & ~MREMAP_MAYMOVE) != 0) {
    std::va_list rest;
    va_start(rest, flags);
    to = va_arg(rest, void*);
    va_end(rest);
  }
  const Passage passage;
  void* const moved = real_mremap(from, old_size, size, flags, to);
  Passage::log(from, old_size);
  if ((flags & MREMAP_FIXED) != 0) Passage::log(to, size);
  return moved;
}

int gated_mprotect(void* address, std::size_t size, int access) noexcept {
  const Passage passage;
  const int result = real_mprotect(address, size, access);
  Passage::log(address, size);
  return result;
}

template <typename Function>
Replacement replacement(const char* name, Function original, Function substitute) {
  return {name, reinterpret_cast<void*>(original), reinterpret_cast<void*>(substitute)};
}

struct Installer {
  Installer() {
    // The child has none of the threads that were inside.
    pthread_atfork(nullptr, nullptr, [] { calls_inside = 0; });
  }

  ImportTables imports{{replacement("mmap", real_mmap, &gated_mmap<&real_mmap>),
                        replacement("mmap64", real_mmap64, &gated_mmap<&real_mmap64>),
                        replacement("munmap", real_munmap, &gated_munmap),
                        replacement("mremap", real_mremap, &gated_mremap),
                        replacement("mprotect", real_mprotect, &gated_mprotect)}};
  GracePeriod earlier_calls;
};

}  // namespace

bool try_install() {
  static auto* const installer = new Installer;
  // In this order: an earlier call may be binding its import lazily, which undoes the replacement.
  const bool waited = installer->earlier_calls.is_over();
  const ImportTables::Outcome outcome = installer->imports.replace();
  if (outcome.changed) {
    ++installation_count;
    installer->earlier_calls.begin();
  }
  return waited && outcome.complete && !outcome.changed;
}

std::uint64_t installations() { return installation_count; }

bool log_is_filling() { return changes_logged - changes_read > kLogLength / 4; }

Closed::Closed() noexcept {
  is_closed = true;
  const Seconds deadline = now() + kLongestDrain;
  while (calls_inside > 0 && now() < deadline) sleep_briefly();
  // A thread that counts itself from now on sees that the gate is closed, and turns back.
  drained_ = now() < deadline;
}

Closed::~Closed() { is_closed = false; }

// NOLINTNEXTLINE(readability-convert-member-functions-to-static): it needs the gate closed
std::optional<Change> Closed::next_change() noexcept {
  if (changes_read == changes_logged) return std::nullopt;
  if (changes_logged - changes_read > kLogLength) {
    changes_read = changes_logged.load();
    return Change{.span = {nullptr, std::numeric_limits<Bytes>::max()}, .maps_file = true};
  }
  const LogEntry& entry = change_log[changes_read++ % kLogLength];
  return Change{.span = {entry.data, entry.size}, .maps_file = entry.maps_file};
}

// NOLINTNEXTLINE(readability-convert-member-functions-to-static): it needs the gate closed
bool Closed::try_protect(Span span, Access access) noexcept {
  const int flags = access == Access::kRead ? PROT_READ : PROT_READ | PROT_WRITE;
  return syscall(SYS_mprotect, span.data, span.size, flags) == 0;
}

}  // namespace ebbtide::os::gate
