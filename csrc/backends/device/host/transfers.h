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

  // For a block that leaves in pieces of its own: takes its place in the link's queue.
  void start() {
    ready = block.last_uses();
    in_pieces_ = true;
    next_start = std::max(link_.out_free_, link_.clock_);
    const Bytes piece = link_.store_->largest_piece();
    const Bytes more_pieces = (block.length_ - 1) / piece;
    end = link_.out_free_ = next_start + link_.time_of(block.length_, link_.speed().out) +
                            static_cast<double>(more_pieces) * link_.speed().latency;
  }

  bool queued() const { return !in_pieces_ || sent == block.length_; }
  bool done() const override { return cancelled_ || (end && *end <= link_.clock_); }
  Interval ran() const override { return ending_at(end.value_or(0), block, link_.speed().out); }

  void wait() override {
    if (cancelled_) return;
    try {
      if (!end) link_.send_group();
      link_.wait_until(end.value_or(0));
      link_.copy_out_until(*this, std::numeric_limits<Seconds>::infinity());
    } catch (...) {
      cancel();
      throw;
    }
    leave_queue();
    block.free_buffer();
  }

  // A copy that is all queued goes on, and serves a later eviction.
  bool cancel() override {
    if (!queued()) {
      link_.store_->withdraw_promise(std::exchange(promised, 0));
      if (end == link_.out_free_) link_.out_free_ = next_start;
      block.forget_copy();
    }
    leave_queue();
    std::erase_if(link_.group_, [&](const auto& member) { return member.get() == this; });
    if (link_.group_.empty()) link_.send_group();  // which gives its room back
    block.keep_copy_as_spare();
    return cancelled_ = true;
  }

  DeviceBlock& block;
  const bool to_disk;
  std::optional<Seconds> end;         // once it has its place in the queue
  std::vector<DeviceEventPtr> ready;  // what its first piece must wait for
  Bytes promised = 0;                 // by the store, for the pieces that it has yet to take
  Bytes held = 0;                     // in pieces
  Bytes sent = 0;                     // in the pieces that are queued
  std::size_t parts = 0;              // their number
  Seconds next_start = 0;

 private:
  void leave_queue() {
    std::erase_if(link_.departing_, [&](const auto& other) { return other.get() == this; });
  }

  DeviceLink& link_;
  bool in_pieces_ = false;
  bool cancelled_ = false;
};

class DeviceLink::Arrival final : public Completion {
 public:
  Arrival(DeviceLink& link, DeviceBlock& arriving, DeviceEventPtr buffer_free)
      : block(arriving), room(std::move(buffer_free)), since(link.clock_), link_(link) {}

  bool queued() const { return parts == block.copy_.size(); }
  bool done() const override { return cancelled_ || (queued() && end <= link_.clock_); }
  Interval ran() const override { return ending_at(end, block, link_.speed().in); }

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
