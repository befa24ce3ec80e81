#pragma once

#include "backends/device/host/device_link.h"
#include "engine/engine_session.h"

namespace ebbtide {

// The tiers below a device: pinned memory, and then the disk.
class HostTier final : public Tier {
 public:
  // A link that is not `tuned` takes no device memory of its own.
  HostTier(Device& device, const SessionOptions& options, bool tuned);

  DeviceLink& link() override { return link_; }
  Bytes cap() const override { return with_disk(disk_.caps.space); }
  Bytes space() const override { return with_disk(std::min(disk_.caps.space, disk_.comfortable)); }
  Bytes host() const override { return host_; }
  bool make_room(const Storage& storage, StorageTable& storages) const override;
  Bytes window() const override { return kUnlimited; }
  Machine machine() const override;
  Accounts accounts() override;
  const std::shared_ptr<HostStore>& store() const { return store_; }
  void trim() { store_->trim(); }

 private:
  Bytes with_disk(Bytes disk) const {
    const Bytes pinned = host_ - store_->staging() - store_->set_aside_bytes();
    return std::min(pinned + store_->borrowed() + disk, kUnlimited);
  }

  const DiskOptions disk_;
  const Bytes host_;
  const std::shared_ptr<SpillFile> file_;
  const std::shared_ptr<HostStore> store_;
  DeviceLink link_;
};

}  // namespace ebbtide
