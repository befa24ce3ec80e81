#include "plan/row_blocks.h"

#include <gtest/gtest.h>

namespace ebbtide {
namespace {

constexpr Bytes kLogits = 100 * kMiB;

// A product makes 16-bit logits. A loss casts them, and its gradient goes to another product.
Trace loss_step() {
  Trace trace;
  const auto add = [&](std::string_view name, bool row_wise, const std::vector<SlotIndex>& reads,
                       Bytes result, OpIndex end) {
    Op op{
        .name = name, .uses = {}, .seconds = 0.01, .row_key = row_wise ? 1 + trace.ops.size() : 0};
    for (const SlotIndex slot : reads) op.uses.push_back({.slot = slot});
    op.arguments = static_cast<int>(op.uses.size());
    if (result > 0) {
      op.uses.push_back({.slot = static_cast<SlotIndex>(trace.slots.size()), .writes = true});
      trace.slots.push_back({.storage = {.size = result}, .born = trace.size(), .end = end});
    }
    trace.ops.push_back(op);
  };
  add("mm", false, {}, kLogits, 2);
  add("cast", true, {0}, 2 * kLogits, 3);
  add("log_softmax", true, {1}, 2 * kLogits, 6);
  add("nll_loss", true, {2}, 0, 0);
  add("nll_loss_backward", true, {2}, 2 * kLogits, 6);
  add("log_softmax_backward", true, {3, 2}, 2 * kLogits, 7);
  add("cast", true, {4}, kLogits, 8);
  add("mm", false, {5}, 0, 0);
  return trace;
}

Limits loss_limits(Bytes memory, double link_speed) {
  Limits limits{.memory = memory};
  limits.recompute = true;
  limits.machine.write_speed = limits.machine.read_speed = link_speed;
  return limits;
}

TEST(RowBlocks, ALossThatDoesNotFitNeedsItsLogitsOnlyOnce) {
  const Trace whole = loss_step();
  EXPECT_EQ(TraceIndex(whole).peak(), 6 * kLogits);

  const SlicedTrace sliced = slice_trace(whole, loss_limits(3 * kLogits / 2, 1e9), {});
  EXPECT_LT(TraceIndex(sliced.trace).peak(), 5 * kLogits / 4);
  EXPECT_EQ(sliced.sliced, 8 * kLogits);
  EXPECT_EQ(sliced.trace.slots.size(), 2U);
}

TEST(RowBlocks, NothingIsSlicedWithRoomToSpareOrWithoutRecomputing) {
  EXPECT_EQ(slice_trace(loss_step(), loss_limits(20 * kLogits, 1e9), {}).sliced, 0);
  Limits swapping_only = loss_limits(2 * kLogits, 1e9);
  swapping_only.recompute = false;
  EXPECT_EQ(slice_trace(loss_step(), swapping_only, {}).sliced, 0);
}

TEST(RowBlocks, ALossThatFitsIsDeferredOnlyIfTheLinkIsSlower) {
  Trace trace = loss_step();
  trace.slots.push_back({.storage = {.size = 8 * kLogits}});
  for (const auto& [speed, deferred] : {std::pair(1e9, true), std::pair(1e13, false)}) {
    Limits limits = loss_limits(12 * kLogits, speed);
    limits.machine.cost_per_byte = 0;
    Deferrals deferrals;
    add_deferrals(trace, limits, deferrals);
    EXPECT_EQ(slice_trace(trace, limits, deferrals).sliced > 0, deferred) << speed;
  }
}

TEST(RowBlocks, AKindOfCallIsNotDeferredIfAnotherOfItsResultsIsNeededWhole) {
  Trace trace = loss_step();
  trace.slots.push_back({.storage = {.size = 8 * kLogits}});
  trace.ops[6].row_key = trace.ops[2].row_key;
  Deferrals deferrals;
  add_deferrals(trace, loss_limits(12 * kLogits, 1e9), deferrals);
  EXPECT_FALSE(deferrals.contains(trace.ops[2].row_key));
}

TEST(RowBlocks, AnOperatorThatAChainReadsTwiceTakesItsTimeOnce) {
  Trace trace;
  trace.slots.push_back({.storage = {.size = kLogits}});
  for (OpIndex at = 0; at < 100; ++at) {
    const std::vector<Use> uses{{.slot = at}, {.slot = at}, {.slot = at + 1, .writes = true}};
    trace.ops.push_back({.name = "mul", .uses = uses, .seconds = 0.01, .row_key = 1});
    trace.ops.back().arguments = 2;
    trace.slots.push_back({.storage = {.size = kLogits}, .born = at, .end = at + 2});
  }
  trace.ops.push_back({.name = "mm", .uses = {{.slot = 100}}, .seconds = 0.01});
  trace.ops.back().arguments = 1;

  const SlicedTrace sliced = slice_trace(trace, loss_limits(3 * kLogits, 1e9), {});
  EXPECT_EQ(sliced.trace.slots.size(), 2U + 100 / kDeepestChain);
  EXPECT_NEAR(TraceIndex(sliced.trace).start.back(), 1.01, 1e-6);
}

TEST(RowBlocks, AnOperatorThatReadsItsOwnResultRunsWhole) {
  Trace trace = loss_step();
  trace.ops[1].uses.front().slot = 1;
  const SlicedTrace sliced = slice_trace(trace, loss_limits(3 * kLogits / 2, 1e9), {});
  EXPECT_FALSE(sliced.trace.ops[1].in_blocks);
  EXPECT_GE(TraceIndex(sliced.trace).peak(), 2 * kLogits);
}

TEST(RowBlocks, ASumOfManyTermsIsBuiltBeforeItsLeavesOutweighIt) {
  EXPECT_FALSE(is_too_heavy(std::vector<Bytes>(2, kMiB), kMiB, kGiB));
  EXPECT_TRUE(is_too_heavy(std::vector<Bytes>(3, kMiB), kMiB, kGiB));
}

}  // namespace
}  // namespace ebbtide
