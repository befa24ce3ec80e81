#pragma once

#include <array>
#include "backends/device/device_block.h"

namespace ebbtide {

// A device to a HostStore and back, on one side stream a direction.
//
// The host runs far ahead of the device, so asking whether a copy has ended says nothing about the
// point in the compute stream that is being queued. The link keeps a clock of its own instead,
// which operators' known times advance, and calls a transfer done when that clock says so. Waiting
// for one only makes the compute stream wait. So blocks are freed at the same points in every step,
// and a wrong clock costs time alone.
//
// Small blocks that leave together are gathered on the device and share a piece and a copy, and so
// do those of one piece that come back together. Not thread-safe.
class DeviceLink {
 public:
  struct Speed {
    double out = 12e9;  // bytes a second
    double in = 12e9;
    Seconds latency = 10e-6;
  };

  // It takes twice `group` of the device, and measures itself with a copy of up to `probe`. For
  // the program's packs, it widens its groups to at most `pack`.
  DeviceLink(Device& device, std::shared_ptr<HostStore> store, Bytes group, Bytes probe,
             Bytes pack = 0);

  // Throws NoRoom or SpillError at once if the store has no room. A `lender` is the program's own
  // pool, and `pack` is as in Tier::Destination.
  using Lender = std::shared_ptr<PinnedPool>;
  CompletionPtr swap_out(DeviceBlock& block, bool to_disk = false, const Lender& lender = nullptr,
                         Bytes pack = 0);
  CompletionPtr swap_in(DeviceBlock& block, WorkQueue::Urgency urgency);
  // Of a swapped block: copies a part to the device, for the current stream's next work.
  void read(DeviceBlock& block, Bytes offset, os::Span to);
  const HostStore::Client& client() const { return client_; }
  Traffic outbound() const { return outbound_; }
  Traffic inbound() const { return inbound_; }
  Seconds clock() const { return clock_; }
  Seconds take_stall() { return std::exchange(stall_, 0); }

  // Call for each operator that is queued. It also moves on what the disk has read.
  void advance(Seconds seconds);
  // These give back what it took of the device: for packs, and all of it.
  void narrow();
  void stop_grouping();
  // It is told the size of each buffer that a load is about to take.
  void before_allocating(std::function<void(Bytes)> observer) { observer_ = std::move(observer); }
  const Speed& speed() const { return speed_; }

 private:
  class Departure;
  class Arrival;

  void measure(Bytes size);
  void widen(Bytes size);
  // Makes the block depend on its copy below, if that is still valid. Throws NoRoom.
  static bool claim_clean_copy(DeviceBlock& block);
  void copy_out(DeviceBlock& block, bool to_disk, const Lender& lender);
  bool join_pack(const std::shared_ptr<Departure>& departure, const Lender& lender, Bytes pack);
  bool join_group(const std::shared_ptr<Departure>& departure, const Lender& lender, Bytes room);
  void send_group();
  void try_send_group();
  bool copy_in(Arrival& arrival, bool wait);
  bool copy_in_with_neighbours(const Arrival& arrival);
  void pump();
  Seconds occupy(Seconds& queue, Traffic& traffic, Bytes size, double speed) const;
  void wait_until(Seconds time);

  Device& device_;
  const std::shared_ptr<HostStore> store_;
  HostStore::Client& client_;
  std::function<void(Bytes)> observer_;
  Speed speed_;
  Bytes usual_group_ = 0;
  const Bytes largest_pack_;
  Bytes staged_ = 0;  // the size of each of these two
  std::unique_ptr<DeviceBlock> gathered_;
  std::unique_ptr<DeviceBlock> scattered_;
  // The two for the usual groups, while wider ones stand in for them.
  std::array<std::unique_ptr<DeviceBlock>, 2> usual_;

  std::vector<std::shared_ptr<Departure>> group_;
  std::shared_ptr<Piece> group_piece_;  // room that is set aside for it
  Lender group_lender_;
  Bytes group_room_ = 0;
  Bytes group_bytes_ = 0;
  Seconds group_since_ = 0;
  std::list<std::shared_ptr<Arrival>> waiting_;  // for the disk, or for company

  Seconds clock_ = 0;
  Seconds out_free_ = 0;
  Seconds in_free_ = 0;
  Seconds stall_ = 0;
  Traffic outbound_;
  Traffic inbound_;
};

}  // namespace ebbtide
