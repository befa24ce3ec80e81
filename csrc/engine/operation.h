#pragma once

#include <algorithm>
#include <string>
#include <vector>

#include "base/timing.h"
#include "engine/storage.h"

namespace ebbtide {

// The kind of the stand-ins for work outside any operator, such as a bare allocation.
inline constexpr Hash kUntraced = 0;

// Lives as long as the process: traces point to its name.
struct OperatorInfo {
  static constexpr const char* kSmallerBatch = "a smaller batch";

  std::string name;
  Hash kind = kUntraced;
  const char* advice = kSmallerBatch;  // what else helps when it is refused
  bool builtin = true;                 // its kernels keep no address after they return
  // It is a library's, but is known to be one plain kernel, which keeps no address either.
  bool self_contained = false;
  bool allocates = false;
  // It changes no argument and draws no random number, so it can be run just to be measured.
  bool pure = false;
  bool in_blocks = false;  // it stands for a chain that ends in the operator of that name
  bool collective = false;
  bool sparing = false;          // it may touch only a little of an argument
  bool peeks = false;            // it touches one element at most
  bool rereads = false;          // it passes over its memory many times, or in no order
  bool locks_generator = false;  // also while it allocates
  bool reorders = false;  // it may copy its results, as well as its arguments, into another layout
};

// A large storage among an operator's arguments or results.
struct Operand {
  os::Span bytes;
  void* handle = nullptr;  // the framework's
  bool writes = false;
  os::Span touched{};            // a part that the tensor covers without gaps, if it has one
  bool overwrites = false;       // without reading, so a replay does not need its bytes
  const void* tensor = nullptr;  // the framework's, if it is known; valid during the call
  bool requires_grad = false;
};

// Autograd numbers its nodes as it makes them.
using NodeNumber = std::uint64_t;
inline constexpr NodeNumber kAnyNode = std::numeric_limits<NodeNumber>::max();

// Where a call comes from.
struct Context {
  bool worker_thread = false;        // inside another operator's parallel loop
  bool backward_of_block = false;    // in the backward pass of a graph made under the budget
  bool for_trainer = false;          // on a thread that runs the training thread's backward pass
  Hash opaque_region = 0;            // inside a function that is not planned, or its backward
  std::optional<NodeNumber> node{};  // in a backward pass; kAnyNode if it has no place in the order
  bool records_gradients = false;
  bool hides_graph = false;  // a graph may be made that no operand shows, as in a custom Function
  std::string_view opaque_name{};  // of that function
};

// What an operator takes from malloc while it runs: surely, and perhaps.
struct Scratch {
  Bytes least = 0;
  Bytes most = 0;
  Bytes results = 0;  // what it also allocates as tensors, for a refusal that comes before those
};

struct Pin {
  StorageId storage = StorageId::kNone;
  bool allocated = false;  // by the operation
  bool written = false;
  bool only_read = false;   // as an operator that is not built in has declared
  Bytes touched = 0;        // by the operator, at most
  bool sliced = false;      // it is counted as such
  bool met_writer = false;  // another operation was writing the storage when this one pinned it
  // The storage's count of writes when it was pinned, plus this operation's own since.
  std::int64_t known_writes = 0;
};

// One call of an operator, with all that it calls on the same thread. It lives on that thread's
// stack and costs nothing until it meets a large storage.
struct Operation {
  explicit Operation(const OperatorInfo& called) : info(called) {}

  const OperatorInfo& info;
  Context context;
  bool begun = false;
  bool bound = false;           // by the budget
  std::uint64_t traced_in = 0;  // the step's serial number, if it is traced
  OpIndex traced_as = 0;
  bool refused = false;  // it runs on from disk, to learn its need, and then fails
  bool replay = false;
  bool recomputes = false;  // it is a replay, and neither a proof nor a chain's first run
  // It holds the first run's room, so it does not wait for other threads to give up theirs.
  bool proves = false;
  // A budget should not grow for it: it can be left out, or tried again on a compacted device.
  bool tentative = false;
  // A chain has begun to write its result over a leaf, and would lose both if it stopped.
  bool overwrites_leaf = false;
  // Its kernel holds addresses that a move would spoil.
  bool in_kernel = false;
  std::shared_ptr<Timing> timing;         // if the work clock does not tell how long it runs
  std::shared_ptr<TotalTiming> blocks;    // that timing, for a chain
  Seconds started = 0;                    // on the session's work clock
  std::optional<Seconds> replay_seconds;  // once it has a recipe
  std::vector<Pin> pinned;
  // For each storage that it changes and did not allocate, the version before, or null.
  std::vector<std::shared_ptr<Version>> overwritten;
  Bytes argument_bytes = 0;
  Bytes allocated = 0;
  Bytes peak_allocated = 0;
  Scratch scratch;  // estimated from its arguments

  Pin* pin_of(const Storage& storage) {
    const auto pin = std::ranges::find(pinned, storage.id(), &Pin::storage);
    return pin != pinned.end() ? &*pin : nullptr;
  }
  bool pins(const Storage& storage) const {
    return std::ranges::count(pinned, storage.id(), &Pin::storage) > 0;
  }
  // A kernel from outside the framework may write whatever its own operators have pinned.
  bool may_write_unseen(const Storage& storage) const {
    if (info.builtin || replay) return false;
    const auto pin = std::ranges::find(pinned, storage.id(), &Pin::storage);
    return pin == pinned.end() || !pin->only_read;
  }
  Bytes need() const { return argument_bytes + peak_allocated; }
};

}  // namespace ebbtide
