#pragma once

#include "backends/device/device_context.h"
#include "backends/device/segments.h"

namespace ebbtide {

// Keeps the free bytes of a caching allocator usable under a cap.
//
// Such an allocator never joins two segments, and one live block keeps a whole segment. So after a
// step that met the cap, this replaces the cache by a few segments of nearly all the room, in which
// free neighbours join. From then on it knows where the holes are, and before an allocation that
// would find none, it moves a few storages aside on the device. That is some fifty times faster
// than evicting them.
//
// What it knows is only a hint: the allocator may hold blocks that it cannot see, or may have given
// a segment back. Not thread-safe.
class Defragmenter {
 public:
  Defragmenter(DeviceContext& context, DeviceFramework& framework)
      : context_(context), framework_(framework), device_(context.device) {}

  // Before an operator's kernel, with its arguments in place.
  void merge_if_due();
  void note_block(Bytes size) { largest_block_ = std::max(largest_block_, size); }
  // Before `size` bytes are allocated on the current stream. It may fail to, and evicts nothing.
  bool make_hole(Bytes size) noexcept;
  // The same, but it returns true only if it knows that the allocator would find none.
  bool lacks_hole(Bytes size) noexcept;
  // Where that fails: it may also move the operation's own storages, which must then be prepared
  // again.
  bool make_hole_among_arguments(const Operation& operation, Bytes size);
  // After the allocator found no room for `size`. Small blocks cannot use the segments. So the
  // large ones that lie beside those move in, or else small storages leave. Returns whether any
  // did. Throws NoRoom.
  bool make_room_for_small(Bytes size, int attempts);
  // The allocator found none, so look again.
  void doubt() { known_hole_ = 0; }
  // Evicts all that can move, and empties the cache. The segment may have been in the way, so the
  // next one leaves more room beside it.
  void dissolve();
  void restart();

 private:
  // The allocator picks a block's place, so those that it should not have offered are held.
  using Plugs = std::vector<std::unique_ptr<Buffer>>;
  struct Survey {
    std::vector<Occupant> occupants;
    std::vector<Storage*> storages;  // one for each
  };
  struct Clearing {
    os::Span window;
    std::vector<Storage*> storages;  // in it, the largest first
  };

  bool has_segment() const { return !segments_.empty() && one_stream_; }
  bool may_have_lost_segment() const;
  void reserve_small_segments(Bytes spare) noexcept;
  void regain_small_segments();
  Bytes unreserved();
  os::Span add_segment(Bytes size);
  // The large storages that could move, and lie in no segment, by address.
  std::vector<Storage*> strays() const;
  void pack_old_segments();
  void gather();
  bool strays_leave_cheaply() const;
  void start_over();
  void make_room_for_segments();
  void move_strays_into_segments();
  // Into the holes of the segments that there are. Returns whether any moved.
  bool take_strays_in();
  // These leave the part that is `spared` as it is.
  Survey survey(os::Span spared) const;
  bool open_hole(Bytes size, os::Span spared);
  void move_out(const Clearing& clearing, os::Span spared);

  void move(Storage& storage, const std::function<bool(const std::byte*)>& is_good_place,
            Plugs& plugs);
  std::optional<Clearing> choose(const Survey& survey, Bytes size, Fit fit) const;

  DeviceContext& context_;
  DeviceFramework& framework_;
  Device& device_;
  Segments segments_;
  // One tiny block in each spare segment for small blocks, so that the allocator cannot release it.
  Plugs anchors_;
  bool merged_ = false;
  Bytes largest_block_ = 0;
  Bytes released_before_ = 0;  // by the allocator, when the segments were made
  Bytes known_hole_ = 0;       // there is one of at least this size
  std::optional<StreamId> stream_;
  bool one_stream_ = true;  // a segment serves only the stream that it was made on
  int dissolved_ = 0;
};

}  // namespace ebbtide
