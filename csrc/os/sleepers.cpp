#include "os/sleepers.h"

#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>

#include <array>
#include <climits>
#include <fstream>

namespace ebbtide::os {
namespace {

using CallArguments = std::array<std::uintptr_t, 3>;

// The call may end meanwhile and its arguments be freed, so they are not read in place.
template <typename Value>
std::vector<Value> read_own_memory(std::uintptr_t address, std::size_t count) {
  std::vector<Value> values(std::min<std::size_t>(count, IOV_MAX));
  const iovec to{values.data(), values.size() * sizeof(Value)};
  const iovec from{reinterpret_cast<void*>(address), to.iov_len};  // NOLINT(*-int-to-ptr)
  if (process_vm_readv(getpid(), &to, 1, &from, 1, 0) < 0) values.clear();
  return values;
}

std::vector<Span> scattered_buffers(std::uintptr_t list, std::size_t count) {
  std::vector<Span> buffers;
  for (const iovec& piece : read_own_memory<iovec>(list, count)) {
    buffers.push_back({static_cast<std::byte*>(piece.iov_base), static_cast<Bytes>(piece.iov_len)});
  }
  return buffers;
}

std::vector<Span> buffers_of_call(long number, const CallArguments& arguments) {
  switch (number) {
    case SYS_read:
    case SYS_pread64:
    case SYS_recvfrom:
      // NOLINTNEXTLINE(*-int-to-ptr)
      return {{reinterpret_cast<std::byte*>(arguments[1]), static_cast<Bytes>(arguments[2])}};
    case SYS_readv:
    case SYS_preadv:
    case SYS_preadv2:
      return scattered_buffers(arguments[1], arguments[2]);
    case SYS_recvmsg:
      for (const msghdr& message : read_own_memory<msghdr>(arguments[1], 1)) {
        return scattered_buffers(address_of(message.msg_iov), message.msg_iovlen);
      }
      return {};
    default:
      return {};
  }
}

}  // namespace

std::optional<std::vector<Span>> buffers_of_sleeping_thread(std::uint64_t thread) {
  // The file holds "running", or the call's number and arguments. The number is -1 outside a call.
  std::ifstream state("/proc/self/task/" + std::to_string(thread) + "/syscall");
  if (state.peek() == std::ifstream::traits_type::eof()) return std::vector<Span>();
  long number = -1;
  CallArguments arguments{};
  state >> number >> std::hex >> arguments[0] >> arguments[1] >> arguments[2];
  if (!state || number < 0) return std::nullopt;
  return buffers_of_call(number, arguments);
}

bool on_main_thread() noexcept { return syscall(SYS_gettid) == getpid(); }

}  // namespace ebbtide::os
