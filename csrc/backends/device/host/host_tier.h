#pragma once

#include <cmath>

#include "backends/device/host/device_link.h"
#include "backends/device/host/pinner.h"
#include "engine/backend.h"
#include "engine/session_options.h"

namespace ebbtide {

// What lies below one device: its link to the host, and its part of the store that all share.
class HostTier final : public Tier {
 public:
  // A link that is not `tuned` takes no device memory of its own.
  HostTier(Device& device, const BlockMap<DeviceBlock>& blocks, const SessionOptions& options,
           std::shared_ptr<HostStore> store, bool tuned);

  // For all devices of a session. `device` may be any of them.
  static std::shared_ptr<HostStore> make_store(Device& device, const SessionOptions& options);

  // Call for each operator that is queued, with its time.
  void advance(Seconds seconds);
  DeviceLink& link() { return link_; }
  const std::shared_ptr<HostStore>& store() const { return store_; }
  // Only if a weight could be saved from its file in time.
  bool may_use_source_files() const {
    return store_->file() != nullptr && std::isinf(disk_.caps.bandwidth);
  }
  // It is asked for a free block before each load, and returns whether there is one.
  void before_load(std::function<bool(Bytes)> make_place) { make_place_ = std::move(make_place); }
  // It is told of each storage that is about to leave.
  void before_swap_out(std::function<void(const Storage&)> observer) {
    observer_ = std::move(observer);
  }

  CompletionPtr swap_out(const Storage& storage, Destination destination) override;
  CompletionPtr swap_in(const Storage& storage, WorkQueue::Urgency urgency) override;
  bool make_room(const Storage& storage, StorageTable& storages) override;
  bool has_place_for(const Storage& storage) override {
    return !make_place_ || make_place_(storage.size());
  }
  Capacity capacity() const override;
  Machine machine() const override;
  Accounts accounts() override;
  Seconds clock() const override { return link_.clock(); }
  Seconds take_stall() override { return link_.take_stall(); }
  void expect(Bytes size) override { pinner_.aim_at(size, link_.speed().pin); }
  Seconds end_step(const Trace& trace, bool cold) override;

 private:
  Bytes pinned_so_far() const;

  const BlockMap<DeviceBlock>& blocks_;
  const DiskOptions disk_;
  const std::shared_ptr<HostStore> store_;
  DeviceLink link_;
  Pinner pinner_;
  std::function<void(const Storage&)> observer_;
  std::function<bool(Bytes)> make_place_;
};

}  // namespace ebbtide
