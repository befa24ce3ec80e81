// When row-wise operators are deferred and run in blocks, and what a step looks like then.
#pragma once

#include <span>
#include <unordered_map>

#include "plan/plan.h"

namespace ebbtide {

// A chain this long is built at once, which bounds the stack and what each later reader computes
// again.
constexpr int kDeepestChain = 32;

// One call of a row-wise operator.
struct RowWiseCall {
  Bytes arguments = 0;  // and its scratch
  Bytes deferred = 0;   // its largest deferred argument
  Bytes result = 0;
  bool in_graph = false;       // so more tensors like its result are likely to follow
  Bytes planned = kUnlimited;  // the smallest result that the planner wants deferred
};

enum class RowChoice {
  kWhole,
  kDeferIfPossible,  // or else whole
  kDefer,            // or else in blocks
  kInBlocks,
};

// It goes by sizes alone, so it works in a first step, and a step's trace stays the same.
RowChoice choose_for_rows(const RowWiseCall& call, Bytes room);

// Whether holding a chain's leaves would cost more than its result, as along a residual stream.
bool is_too_heavy(std::span<const Bytes> leaves, Bytes result, Bytes room);

// For the keys of operators, the smallest result to defer.
using Deferrals = std::unordered_map<Hash, Bytes>;

// Below this share of the limit, dropping a result saves as much as deferring it, with less work.
inline bool is_worth_deferring(Bytes result, Bytes limit) { return result >= limit / 16; }
// Adds the chains that fit, but that are faster to run in blocks than to make room for.
void add_deferrals(const Trace& trace, const Limits& limits, Deferrals& deferrals);

// The step as a session with these limits would run it, and the bytes that are never whole in it.
struct SlicedTrace {
  Trace trace;
  Bytes sliced = 0;
};
SlicedTrace slice_trace(const Trace& trace, const Limits& limits, const Deferrals& deferrals);

}  // namespace ebbtide
