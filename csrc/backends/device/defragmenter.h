#pragma once

#include "backends/device/device_context.h"
#include "backends/device/holes.h"

namespace ebbtide {

// Keeps the free bytes of a caching allocator usable under a cap.
//
// Such an allocator never joins two segments, and one live block keeps a whole segment. So after a
// step that met the cap, this replaces the cache by one segment of nearly all the room, in which
// free neighbours join. From then on it knows where the holes are, and before an allocation that
// would find none, it moves a few storages aside on the device. That is some fifty times faster
// than evicting them.
//
// What it knows is only a hint: the allocator may hold blocks that it cannot see, or may have given
// the segment back. Not thread-safe.
class Defragmenter {
 public:
  explicit Defragmenter(DeviceContext& context) : context_(context), device_(context.device) {}

  // Before an operator's kernel, with its arguments in place.
  void merge_if_due();
  // Before `size` bytes are allocated on the current stream. It may fail to, and evicts nothing.
  bool make_hole(Bytes size) noexcept;
  // Where that fails: it may also move the operation's own storages, which must then be prepared
  // again.
  bool make_hole_among_arguments(const Operation& operation, Bytes size);
  // After the allocator found no room for `size`. Small blocks cannot use the segment, and large
  // ones may have taken the room beside it. Those then move in. Returns whether any did.
  // Throws NoRoom.
  bool make_room_for_small(Bytes size);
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

  bool has_segment() const { return segment_.data != nullptr && one_stream_; }
  bool may_have_lost_segment() const;
  // These leave the part that is `spared` as it is.
  Survey survey(os::Span spared) const;
  bool open_hole(Bytes size, os::Span spared);
  void move_out(const Clearing& clearing, os::Span spared);

  void move(Storage& storage, const std::function<bool(const std::byte*)>& is_good_place,
            Plugs& plugs);
  std::optional<Clearing> choose(const Survey& survey, Bytes size, Fit fit) const;

  DeviceContext& context_;
  Device& device_;
  os::Span segment_;
  Bytes released_before_ = 0;  // by the allocator, when the segment was made
  Bytes known_hole_ = 0;       // there is one of at least this size
  std::optional<StreamId> stream_;
  bool one_stream_ = true;  // a segment serves only the stream that it was made on
  int dissolved_ = 0;
};

}  // namespace ebbtide
