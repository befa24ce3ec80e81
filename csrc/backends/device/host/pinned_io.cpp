#include "backends/device/host/pinned_io.h"

#include <cerrno>
#include <cstring>

#include "base/errors.h"

namespace ebbtide {

template <typename Transfer>
bool PinnedIo::try_in_place(Transfer transfer) {
  if (refused_) return false;
  try {
    transfer();
    return true;
  } catch (const SpillError& error) {
    if (error.code() != EFAULT) throw;
  }
  refused_ = true;
  return false;
}

void PinnedIo::write(const Extent& extent, os::Span from) {
  if (try_in_place([&] { extent.write(from); })) return;
  const std::lock_guard lock(mutex_);
  const os::Span buffer = bounce_buffer(from.size);
  std::memcpy(buffer.data, from.data, from.size);
  extent.write(buffer);
}

void PinnedIo::read(const Extent& extent, os::Span to) {
  if (try_in_place([&] { extent.read(to); })) return;
  const std::lock_guard lock(mutex_);
  const os::Span buffer = bounce_buffer(to.size);
  extent.read(buffer);
  std::memcpy(to.data, buffer.data, to.size);
}

os::Span PinnedIo::bounce_buffer(Bytes size) {
  if (buffer_.size() < size) {
    buffer_ = Frames();
    buffer_ = Frames::fresh(size);
  }
  return buffer_.span().part(0, size);
}

}  // namespace ebbtide
