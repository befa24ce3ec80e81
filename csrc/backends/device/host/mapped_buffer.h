#pragma once

#include "backends/device/host/host_store.h"

namespace ebbtide {

// Pinned memory in one piece, within the store's cap, for a device's kernels to use in place.
class MappedBuffer final : public Buffer {
 public:
  // Throws NoRoom, also if the memory cannot be pinned, or SpillError.
  MappedBuffer(Device& device, std::shared_ptr<HostStore> store, Bytes size);
  MappedBuffer(const MappedBuffer&) = delete;
  MappedBuffer& operator=(const MappedBuffer&) = delete;
  // The store knows nothing of the program's streams, so this waits for the one that used it last.
  ~MappedBuffer() override;

  std::byte* data() const override { return host_.data; }
  void share_with(StreamId stream) override { user_ = stream; }

 private:
  Device& device_;
  StreamId user_;
  const std::shared_ptr<HostStore> store_;
  const os::Span host_;
};

}  // namespace ebbtide
