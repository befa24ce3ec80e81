#include "backends/device/host/backing.h"

#include <cstring>

namespace ebbtide {
namespace {

class InPageableMemory final : public Backing {
 public:
  InPageableMemory(PinnedPool& pool, os::Span bytes) : pool_(pool), bytes_(bytes) {}
  InPageableMemory(const InPageableMemory&) = delete;
  InPageableMemory& operator=(const InPageableMemory&) = delete;
  // NOLINTNEXTLINE(bugprone-exception-escape): the block is the pool's
  ~InPageableMemory() override { pool_.release(bytes_.data); }

  Bytes write(os::Span from) override {
    std::memcpy(bytes_.data, from.data, from.size);
    return 0;
  }
  void read(os::Span to) override { std::memcpy(to.data, bytes_.data, to.size); }

 private:
  PinnedPool& pool_;
  const os::Span bytes_;
};

class OnDisk final : public Backing {
 public:
  OnDisk(PinnedIo& io, Extent extent) : io_(io), extent_(std::move(extent)) {}

  Bytes write(os::Span from) override {
    io_.write(extent_, from);
    return from.size;
  }
  void read(os::Span to) override { io_.read(extent_, to); }

 private:
  PinnedIo& io_;
  const Extent extent_;
};

}  // namespace

std::unique_ptr<Backing> pageable_backing(PinnedPool& pool, Bytes size) {
  const std::optional<os::Span> bytes = pool.try_acquire(size);
  return bytes ? std::make_unique<InPageableMemory>(pool, *bytes) : nullptr;
}

std::unique_ptr<Backing> disk_backing(PinnedIo& io, Extent extent) {
  return std::make_unique<OnDisk>(io, std::move(extent));
}

}  // namespace ebbtide
