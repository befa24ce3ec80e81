// The events of a DeviceLink, for its own sources. The link and the block outlive each.
#pragma once

#include <algorithm>

#include "backends/device/host/device_link.h"

namespace ebbtide {

inline Interval ending_at(Seconds end, const DeviceBlock& block, double speed) {
  return {end - static_cast<double>(block.size()) / speed, end};
}

class DeviceLink::Departure final : public Completion {
 public:
  Departure(DeviceLink& link, DeviceBlock& leaving, bool to_disk)
      : block(leaving), to_disk(to_disk), link_(link) {}

  bool done() const override { return cancelled_ || (end && *end <= link_.clock_); }
  Interval ran() const override { return ending_at(end.value_or(0), block, link_.speed_.out); }

  void wait() override {
    if (cancelled_) return;
    try {
      if (!end) link_.send_group();
    } catch (...) {
      cancel();
      throw;
    }
    link_.wait_until(end.value_or(0));
    block.free_buffer();
  }

  // A copy that is queued goes on, and serves a later eviction.
  bool cancel() override {
    std::erase_if(link_.group_, [&](const auto& member) { return member.get() == this; });
    if (link_.group_.empty()) link_.send_group();  // which gives its room back
    block.keep_copy_as_spare();
    return cancelled_ = true;
  }

  DeviceBlock& block;
  const bool to_disk;
  std::optional<Seconds> end;  // once it is queued

 private:
  DeviceLink& link_;
  bool cancelled_ = false;
};

class DeviceLink::Arrival final : public Completion {
 public:
  Arrival(DeviceLink& link, DeviceBlock& arriving, DeviceEventPtr buffer_free)
      : block(arriving), room(std::move(buffer_free)), since(link.clock_), link_(link) {}

  bool queued() const { return parts == block.copy_.size(); }
  bool done() const override { return cancelled_ || (queued() && end <= link_.clock_); }
  Interval ran() const override { return ending_at(end, block, link_.speed_.in); }

  void wait() override {
    if (cancelled_) return;
    try {
      link_.copy_in(*this, true);
    } catch (...) {
      cancel();
      throw;
    }
    leave_queue();
    link_.wait_until(end);
    // Its address is about to be published, and code that no hook sees may read it at once.
    block.hand_to(block.user_);
    block.keep_copy_as_spare();
  }

  bool cancel() override {
    leave_queue();
    block.free_buffer();
    return cancelled_ = true;
  }

  DeviceBlock& block;
  const DeviceEventPtr room;  // the buffer's earlier user is done with it
  const Seconds since;
  std::size_t parts = 0;  // whose copies are queued
  Bytes bytes = 0;
  Seconds end = 0;

 private:
  void leave_queue() {
    link_.waiting_.remove_if([&](const auto& other) { return other.get() == this; });
  }

  DeviceLink& link_;
  bool cancelled_ = false;
};

}  // namespace ebbtide
