#pragma once

#include "backends/cpu/pages/grouped_transfer.h"
#include "disk/traffic.h"
#include "os/work_queue.h"

namespace ebbtide {

// RAM to a spill file and back. Small blocks that are queued together share a write, and later a
// read. Each still has its own Completion, and counts as one of the traffic's transfers.
class DiskLink {
 public:
  // Beside a larger block's bytes, the fixed cost of a copy is little.
  static constexpr Bytes kLargestGrouped = kMiB;
  static constexpr Seconds kLinger = 0.01;

  // A small block waits up to `linger` for company, unless someone waits for the link.
  explicit DiskLink(std::shared_ptr<SpillFile> file, Seconds linger = kLinger);

  CompletionPtr swap_out(PageBlock& pages);
  CompletionPtr swap_in(PageBlock& pages, WorkQueue::Urgency urgency);
  Traffic outbound() const;
  Traffic inbound() const;
  IoCounts copies() const { return file_ ? file_->copies() : IoCounts{}; }

 private:
  using Moves = std::span<BlockMove>;
  bool is_small(const PageBlock& block) const;
  // `move` returns the bytes that it carried.
  template <typename Move>
  void measure(Traffic& traffic, std::int64_t blocks, Move move);
  WorkQueue::Batching batching(Traffic& traffic, Seconds linger, std::function<void(Moves)> move);

  std::shared_ptr<SpillFile> file_;
  const Bytes largest_group_;
  mutable std::mutex mutex_;
  Traffic outbound_;
  Traffic inbound_;
  // Last, so that their work ends before the rest dies.
  WorkQueue out_;
  WorkQueue in_;
};

struct DiskSpeed {
  double write = 0;  // bytes a second
  double read = 0;
  bool direct = false;
};

// Swaps about `size` bytes out and in, as a session would.
DiskSpeed probe_disk(const std::string& folder, Bytes size);

}  // namespace ebbtide
