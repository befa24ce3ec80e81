#pragma once

#include "engine/block.h"
#include "os/work_queue.h"

namespace ebbtide {

// What one direction of a link has carried, and how long that kept it busy.
struct Traffic {
  Bytes bytes = 0;
  Seconds seconds = 0;  // without the waits that a cap on bandwidth imposes
  std::int64_t transfers = 0;
  Seconds processor_seconds = 0;

  // Less says little about the link.
  static constexpr Bytes kLeastMeasured = 16 * kMiB;
  double speed_or(double guess) const {
    return bytes >= kLeastMeasured ? static_cast<double>(bytes) / seconds : guess;
  }
};

class PinnedPool;

// How the program wants a block to leave. A link heeds what means something to it.
struct Route {
  std::shared_ptr<PinnedPool> pool{};  // holds it, in place of the link's own memory
  bool packed = false;                 // it may wait for others, to share their copy
};

// Moves blocks between the top tier and the one below, with one stream a direction. A block
// belongs to the link until its event is done; only then do its top-tier bytes count as free.
class Link {
 public:
  virtual ~Link() = default;

  virtual CompletionPtr swap_out(Block& block) = 0;
  // For a block that should go on to the tier after that, where there is one.
  virtual CompletionPtr swap_to_disk(Block& block) { return swap_out(block); }
  // `pack` is the size of this block and of those that follow it at once to share its copy, or 0.
  virtual CompletionPtr swap_by(Block& block, const Route& /*route*/, Bytes /*pack*/) {
    return swap_out(block);
  }
  virtual CompletionPtr swap_in(Block& block, WorkQueue::Urgency urgency) = 0;
  virtual Traffic outbound() const = 0;
  virtual Traffic inbound() const = 0;
  // Where the program's work has got to.
  virtual Seconds clock() const { return now(); }
  // How long computing has waited since the last call, where the waiting thread did not.
  virtual Seconds take_stall() { return 0; }
};

}  // namespace ebbtide
