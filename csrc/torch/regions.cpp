#include "regions.h"

#include <ATen/Parallel.h>
#include <ATen/SequenceNumber.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/graph_task.h>

#include <algorithm>
#include <deque>

namespace ebbtide {
namespace {

using NodeNumber = std::uint64_t;

// The newest few ranges of one thread's node numbers. A CPU backward pass runs on the thread that
// asks for it, which as a rule made the graph.
class NodeRanges {
 public:
  void open() { start_ = at::sequence_number::peek(); }

  void close() {
    const NodeNumber end = at::sequence_number::peek();
    const NodeNumber start = std::exchange(start_, kClosed);
    if (start >= end) return;
    ranges_.emplace_back(start, end);
    if (ranges_.size() > kMost) ranges_.pop_front();
  }

  // Identifies the range that holds `node`; 0 if none does.
  Hash find(NodeNumber node) const {
    const auto range = std::ranges::upper_bound(ranges_, node, {}, &Range::second);
    return range != ranges_.end() && range->first <= node ? range->second : 0;
  }

 private:
  using Range = std::pair<NodeNumber, NodeNumber>;
  static constexpr NodeNumber kClosed = std::numeric_limits<NodeNumber>::max();
  static constexpr std::size_t kMost = 16384;

  NodeNumber start_ = kClosed;
  std::deque<Range> ranges_;
};

struct Regions {
  NodeRanges blocks;
  NodeRanges opaque;
  int opaque_depth = 0;
  Hash opaque_calls = 0;
  int bound_backward = -1;  // the last backward pass that reached a node made in a block
};

thread_local Regions regions;

}  // namespace

void enter_block() { regions.blocks.open(); }

void leave_block() { regions.blocks.close(); }

void enter_opaque() {
  if (regions.opaque_depth++ > 0) return;
  ++regions.opaque_calls;
  regions.opaque.open();
}

void leave_opaque() {
  if (--regions.opaque_depth == 0) regions.opaque.close();
}

Context current_context() {
  Context context{.worker_thread = at::in_parallel_region()};
  if (const auto node = torch::autograd::get_current_node()) {
    const int task = torch::autograd::get_current_graph_task_id();
    if (regions.blocks.find(node->sequence_nr()) != 0) regions.bound_backward = task;
    context.backward_of_block = task >= 0 && regions.bound_backward == task;
    context.opaque_region = regions.opaque.find(node->sequence_nr());
  }
  if (regions.opaque_depth > 0) context.opaque_region = ~regions.opaque_calls;
  return context;
}

}  // namespace ebbtide
