#pragma once

#include <array>
#include <deque>

#include "backends/device/device_block.h"
#include "backends/device/host/link_meter.h"

namespace ebbtide {

// A device to a HostStore and back, on one side stream a direction.
//
// The host runs far ahead of the device, so asking whether a copy has ended says nothing about the
// point in the compute stream that is being queued. The link keeps a clock of its own instead,
// which operators' known times advance, and calls a transfer done when that clock says so. Waiting
// for one only makes the compute stream wait. So blocks are freed at the same points in every step,
// and a wrong clock costs time alone.
//
// A device runs one copy at a time in each direction, whatever its stream, so a copy of the
// program's would wait for all that were queued before it. The link therefore queues a piece only
// when its clock says that the one before has ended.
//
// Small blocks that leave together are gathered on the device and share a piece and a copy, and so
// do those of one piece that come back together. Not thread-safe.
class DeviceLink {
 public:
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
  void end_step() {
    meter_.end_step();
    promise_broken_ = false;
  }
  // These give back what it took of the device: for packs, and all of it.
  void narrow();
  void stop_grouping();

  const LinkMeter::Speed& speed() const { return meter_.speed(); }

 private:
  class Departure;
  class Arrival;

  void widen(Bytes size);
  // Makes the block depend on its copy below, if that is still valid. Throws NoRoom.
  static bool claim_clean_copy(DeviceBlock& block);
  // Returns whether its pieces may wait for their turn. Otherwise they are all queued at once.
  bool reserve_below(Departure& departure, const Lender& lender);
  bool take_all_pieces(Departure& departure, const Lender& lender);
  void add_piece(Departure& departure, const Lender& lender);
  // Queues its next piece.
  void copy_out(Departure& departure);
  // Queues those of its pieces that start by `time`. Returns whether that was all of them.
  bool copy_out_until(Departure& departure, Seconds time);
  void pump_out();
  bool join_pack(const std::shared_ptr<Departure>& departure, const Lender& lender, Bytes pack);
  bool join_group(const std::shared_ptr<Departure>& departure, const Lender& lender, Bytes room);
  void send_group();
  void try_send_group();
  bool copy_in(Arrival& arrival, bool wait);
  bool copy_in_with_neighbours(const Arrival& arrival);
  bool is_inbound_full() const { return paced_ && in_free_ > clock_; }
  void pump_in();
  Seconds time_of(Bytes size, double rate) const;
  void count(Traffic& traffic, Bytes size, double rate) const;
  // Returns when it ends. It was asked for at `since`.
  Seconds occupy_inbound(Bytes size, Seconds since);
  void wait_until(Seconds time);

  Device& device_;
  const std::shared_ptr<HostStore> store_;
  HostStore::Client& client_;

  LinkMeter meter_{device_};
  Bytes usual_group_ = 0;
  const Bytes largest_pack_;
  const bool paced_;  // only a link that knows its speed is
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
  // Both have pieces that are not queued yet.
  std::deque<std::shared_ptr<Departure>> departing_;
  std::list<std::shared_ptr<Arrival>> waiting_;  // for their turn, the disk, or company

  bool promise_broken_ = false;  // the store is too full for its sums to tell what fits
  Seconds clock_ = 0;
  Seconds clock_before_ = 0;  // at the start of the last operator that was queued
  Seconds out_free_ = 0;
  Seconds in_free_ = 0;
  Seconds stall_ = 0;
  Traffic outbound_;
  Traffic inbound_;
};

}  // namespace ebbtide
