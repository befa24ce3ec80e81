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
#include <unordered_set>

#include "replay/capture.h"

namespace ebbtide {
namespace {

// The newest few ranges of one thread's node numbers. A CPU backward pass runs on the thread that
// asks for it, which as a rule made the graph.
class NodeRanges {
 public:
  struct Range {
    NodeNumber start = 0;
    NodeNumber end = 0;  // identifies it
    std::string_view name{};
  };

  void open(std::string_view name = {}) {
    start_ = at::sequence_number::peek();
    name_ = name;
  }

  void close() {
    const NodeNumber end = at::sequence_number::peek();
    const NodeNumber start = std::exchange(start_, kClosed);
    if (start >= end) return;
    ranges_.push_back({start, end, name_});
    if (ranges_.size() > kMost) ranges_.pop_front();
  }

  // The range that holds `node`, or one whose end is 0.
  Range find(NodeNumber node) const {
    const auto range = std::ranges::upper_bound(ranges_, node, {}, &Range::end);
    return range != ranges_.end() && range->start <= node ? *range : Range();
  }

 private:
  static constexpr NodeNumber kClosed = std::numeric_limits<NodeNumber>::max();
  static constexpr std::size_t kMost = 16384;

  NodeNumber start_ = kClosed;
  std::string_view name_;
  std::deque<Range> ranges_;
};

struct Regions {
  NodeRanges blocks;
  NodeRanges opaque;
};

thread_local Regions regions;
thread_local constinit int opaque_depth = 0;
thread_local constinit Hash opaque_calls = 0;
thread_local constinit std::string_view opaque_name;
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
  context.hides_graph = context.records_gradients ? in_functional_grad() : in_forward_pass();
  if (context.node) {
    if (made.blocks.find(*context.node).end != 0) bound_backward = task;
    const NodeRanges::Range opaque = made.opaque.find(*context.node);
    context.opaque_region = opaque.end;
    context.opaque_name = opaque.name;
  }
  context.backward_of_block = task >= 0 && bound_backward == task;
  if (opaque_depth > 0) {
    context.opaque_region = ~opaque_calls;
    context.opaque_name = opaque_name;
  }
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

void enter_opaque(const std::string& name) {
  // Traces point to them. The caller's GIL guards the set.
  static auto* const names = new std::unordered_set<std::string>;
  if (opaque_depth++ > 0) return;
  ++opaque_calls;
  opaque_name = *names->insert(name).first;
  change_regions([](Regions& all) { all.opaque.open(opaque_name); });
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
