#include "dispatch/regions.h"

#include <ATen/Parallel.h>
#include <ATen/SequenceNumber.h>
#include <pthread.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/graph_task.h>

#include <algorithm>
#include <deque>
#include <mutex>
#include <thread>

namespace ebbtide {
namespace {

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
};

thread_local Regions regions;
thread_local constinit int opaque_depth = 0;
thread_local constinit Hash opaque_calls = 0;
// The last backward pass that reached a node made in a block.
thread_local constinit int bound_backward = -1;

// A copy of the ranges of the thread that last entered a block, for the device's thread.
struct Shared {
  std::mutex mutex;
  std::thread::id owner;
  Regions regions;
  int bound_backward = -1;
};

Shared& shared() {
  static auto* const instance = [] {
    pthread_atfork(nullptr, nullptr, [] { new (&shared().mutex) std::mutex; });
    return new Shared;
  }();
  return *instance;
}

template <typename Change>
void change_regions(Change change) {
  change(regions);
  const std::lock_guard lock(shared().mutex);
  if (shared().owner == std::this_thread::get_id()) change(shared().regions);
}

Context context_in(const Regions& made) {
  Context context;
  const int task = torch::autograd::get_current_graph_task_id();
  context.node = current_node();
  context.records_gradients = c10::GradMode::is_enabled();
  if (context.node) {
    if (made.blocks.find(*context.node) != 0) bound_backward = task;
    context.opaque_region = made.opaque.find(*context.node);
  }
  context.backward_of_block = task >= 0 && bound_backward == task;
  if (opaque_depth > 0) context.opaque_region = ~opaque_calls;
  return context;
}

}  // namespace

void enter_block() {
  {
    const std::lock_guard lock(shared().mutex);
    if (std::exchange(shared().owner, std::this_thread::get_id()) != std::this_thread::get_id()) {
      shared().regions = regions;
    }
  }
  change_regions([](Regions& all) { all.blocks.open(); });
}

void leave_block() {
  change_regions([](Regions& all) { all.blocks.close(); });
}

void enter_opaque() {
  if (opaque_depth++ > 0) return;
  ++opaque_calls;
  change_regions([](Regions& all) { all.opaque.open(); });
}

void leave_opaque() {
  if (--opaque_depth == 0) change_regions([](Regions& all) { all.opaque.close(); });
}

bool in_backward_pass() { return torch::autograd::get_current_graph_task_id() >= 0; }

// A node that accumulates a gradient runs as soon as it can, and so has the highest number.
std::optional<NodeNumber> current_node() {
  const auto node = torch::autograd::get_current_node();
  return node ? std::optional(node->sequence_nr()) : std::nullopt;
}

Context current_context() {
  Context context = context_in(regions);
  context.worker_thread = at::in_parallel_region();
  return context;
}

Context device_context() {
  if (!in_backward_pass()) return context_in(regions);
  const std::lock_guard lock(shared().mutex);
  Context context = context_in(shared().regions);
  context.for_trainer = true;
  // nn.DataParallel's replicas make their nodes on other threads, so a device's thread may reach no
  // node of the block. It learns from the other devices' threads that the pass is bound.
  const int task = torch::autograd::get_current_graph_task_id();
  if (context.backward_of_block) shared().bound_backward = task;
  context.backward_of_block = shared().bound_backward == task;
  return context;
}

}  // namespace ebbtide
