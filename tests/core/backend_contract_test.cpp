// What every back end promises. A new one joins by adding its rig to `Rigs`.
#include <thread>

#include "rigs.h"
#include "stress.h"

namespace ebbtide {
namespace {

template <typename Backend>
class BackendContract : public testing::Test {};

using Rigs = testing::Types<CpuRig, DeviceRig>;
TYPED_TEST_SUITE(BackendContract, Rigs);

TYPED_TEST(BackendContract, RescuesTheFirstStepAndPlansTheNext) {
  TypeParam rig;
  rig.step(40);
  EXPECT_GT(rig.stats().last_step.rescues, 0);
  for (int i = 0; i < 3; ++i) rig.step(40);
  const Counters last = rig.stats().last_step;
  EXPECT_TRUE(rig.replaying());
  EXPECT_EQ(last.rescues, 0);
  EXPECT_GE(last.swapped_in_bytes, 40 * kMiB - kLimit);
  rig.expect_empty();
}

TYPED_TEST(BackendContract, DropsInTheFirstStepAndPlansTheNextWithNoSpaceBelow) {
  TypeParam rig(0);
  rig.step(30, true);
  EXPECT_GT(rig.stats().last_step.rescues, 0);
  for (int i = 0; i < 3; ++i) rig.step(30, true);
  const Counters last = rig.stats().last_step;
  EXPECT_EQ(last.rescues, 0);
  EXPECT_GE(last.recomputed_bytes, 30 * kMiB - kLimit);
  EXPECT_EQ(last.swapped_out_bytes, 0);
  rig.expect_empty();
}

TYPED_TEST(BackendContract, AStalePlanStillHoldsTheLimit) {
  TypeParam rig;
  for (const int layers : {20, 20, 60, 3, 35}) rig.step(layers);
  EXPECT_GT(rig.counters().swapped_in_bytes, 60 * kMiB);
  rig.expect_empty();
}

TYPED_TEST(BackendContract, KeepsAPlanForEachKindOfStep) {
  TypeParam rig;
  for (int i = 0; i < 4; ++i) {
    rig.step(20);
    rig.step(30);
  }
  const Counters before = rig.counters();
  rig.step(20);
  rig.step(30);
  EXPECT_EQ(rig.counters().plans_built, before.plans_built);
  EXPECT_EQ(rig.counters().rescues, before.rescues);
}

TYPED_TEST(BackendContract, RefusesAnOperatorThatCannotFitAndGoesOn) {
  TypeParam rig;
  const Tensor input = rig.run({}, 8 * kMiB, 1);
  EXPECT_THROW(rig.run({input}, 8 * kMiB, 2), BudgetError);
  rig.check(input);
  rig.free(input);
  rig.expect_empty();
}

TYPED_TEST(BackendContract, RefusesWhatCanNeitherBeDroppedNorSwapped) {
  TypeParam rig(0);
  const Tensor first = rig.run({}, 8 * kMiB, 1);
  EXPECT_THROW(rig.run({}, 8 * kMiB, 2), BudgetError);
  rig.check(first);
  rig.free(first);
  rig.expect_empty();
}

TYPED_TEST(BackendContract, ReportsAFailedDiskAndLosesNothing) {
  TypeParam rig;
  const Tensor first = rig.run({}, 8 * kMiB, 1);
  {
    const Fault fault(os::Call::kWrite, ENOSPC);
    EXPECT_THROW(rig.run({}, 8 * kMiB, 2), SpillError);
  }
  rig.free(rig.run({}, 8 * kMiB, 2));
  {
    const Fault fault(os::Call::kRead, EIO);
    EXPECT_THROW(rig.check(first), SpillError);
  }
  rig.check(first);
  rig.free(first);
  rig.expect_empty();
}

TYPED_TEST(BackendContract, WritesAnUnchangedStorageOnceAndAChangedOneAgain) {
  TypeParam rig;
  Tensor tensor = rig.run({}, kMiB, 1);
  const auto written_by_a_round_trip = [&] {
    const Counters before = rig.counters();
    rig.engine().push_out(false);
    EXPECT_EQ(rig.stats().resident_bytes, 0);
    rig.check(tensor);
    const Counters after = rig.counters();
    return std::max(after.written_bytes - before.written_bytes,
                    after.host_written_bytes - before.host_written_bytes);
  };
  EXPECT_EQ(written_by_a_round_trip(), kMiB);
  EXPECT_EQ(written_by_a_round_trip(), 0);
  rig.overwrite(tensor, 2);
  EXPECT_EQ(written_by_a_round_trip(), kMiB);
  rig.free(tensor);
}

TYPED_TEST(BackendContract, AnInputOutlivesItsTensorWhileADroppedStorageNeedsIt) {
  TypeParam rig(0);
  const Tensor input = rig.run({}, 2 * kMiB, 1);
  const Tensor result = rig.run({input}, 4 * kMiB, 2, true);
  rig.engine().push_out(true);
  rig.free(input);
  EXPECT_EQ(rig.stats().resident_bytes, 2 * kMiB);
  rig.check(result);
  EXPECT_EQ(rig.counters().recomputed_bytes, 4 * kMiB);
  EXPECT_EQ(rig.stats().resident_bytes, 4 * kMiB);
  rig.free(result);
  rig.expect_empty();
}

TYPED_TEST(BackendContract, AWriteToAnInputCopiesItOrRebuildsFirstWhicheverIsSmaller) {
  for (const Bytes size : {kMiB, 4 * kMiB}) {
    TypeParam rig(0);
    Tensor input = rig.run({}, size, 1);
    const Tensor result = rig.run({input}, 2 * kMiB, 2, true);
    rig.engine().push_out(true);
    rig.overwrite(input, 3);
    EXPECT_EQ(rig.counters().recomputed_bytes > 0, size > 2 * kMiB);
    rig.free(rig.run({result, input}, kMiB, 4));
    rig.free(result);
    rig.free(input);
    rig.expect_empty();
  }
}

TYPED_TEST(BackendContract, ClosingBringsBackWhatWasSwappedOrDropped) {
  TypeParam rig;
  const Tensor swapped = rig.run({}, kMiB, 1);
  const Tensor dropped = rig.run({swapped}, kMiB, 2, true);
  rig.engine().push_out(true);
  EXPECT_EQ(rig.stats().resident_bytes, 0);
  EXPECT_EQ(rig.counters().dropped_bytes, kMiB);
  rig.engine().leave(rig.state());
  rig.close(kUnlimited);
  EXPECT_FALSE(rig.engine().has_session());
  rig.check_and_free(dropped);
  rig.check_and_free(swapped);
  EXPECT_FALSE(rig.engine().has_work());
}

TYPED_TEST(BackendContract, MovesAHintedGroupWhenToldAlthoughThereIsRoom) {
  using Command = ManualSwapper::Command;
  TypeParam rig;
  const Tensor tensor = rig.run({}, kMiB, 1);
  rig.engine().add_hint(tensor.operand(),
                        {.policy = SavePolicy::kSwap, .group = GroupId{1}, .even_if_shared = true});
  rig.command(GroupId{2}, Command::kWaitOffload);
  EXPECT_EQ(rig.counters().swapped_out_bytes, 0);
  rig.command(GroupId{1}, Command::kWaitOffload);
  EXPECT_EQ(rig.stats().resident_bytes, 0);
  rig.command(GroupId{1}, Command::kWaitLoad);
  EXPECT_EQ(rig.stats().resident_bytes, kMiB);
  rig.check(tensor);
  rig.free(tensor);
  rig.expect_empty();
}

TYPED_TEST(BackendContract, EvictsWhatMustBeKeptOnlyForTheBudget) {
  TypeParam rig;
  const Tensor kept = rig.run({}, 4 * kMiB, 1);
  rig.engine().add_hint(kept.operand(), {.policy = SavePolicy::kKeep});
  rig.step(30);
  const Bytes loaded = rig.counters().swapped_in_bytes;
  rig.check(kept);
  EXPECT_EQ(rig.counters().swapped_in_bytes, loaded);
  rig.free(rig.run({}, kLimit - 3 * kMiB, 3));
  rig.check(kept);
  EXPECT_EQ(rig.counters().swapped_in_bytes, loaded + 4 * kMiB);
  rig.free(kept);
}

TYPED_TEST(BackendContract, ChangesItsBudgetWhileAnotherThreadComputes) {
  TypeParam rig(kUnlimited, Planning::kInBackground);
  const Tensor shared = rig.run({}, kMiB / 2, 7, true);
  const Budget& budget = rig.state().budget();
  const BudgetSize usual{.total = budget.total(), .storage_cap = budget.storage_cap()};
  {
    const std::jthread other([&] { stress(rig, shared, 1); });
    for (int round = 0; round < 20; ++round) {
      rig.backend.resize(rig.session, {.total = 2 * usual.total, .storage_cap = 2 * kLimit});
      rig.check(shared);
      rig.backend.resize(rig.session, {.total = 3 * usual.total, .storage_cap = kLimit});
    }
  }
  rig.backend.resize(rig.session, usual);
  EXPECT_LE(rig.stats().resident_bytes, kLimit);
  rig.free(shared);
  rig.expect_empty();
}

TYPED_TEST(BackendContract, KeepsItsInvariantsWhileThreadsComputeWriteAndFree) {
  TypeParam rig(kUnlimited, Planning::kInBackground);
  const Tensor shared = rig.run({}, kMiB / 2, 7, true);
  {
    const std::jthread other([&] { stress(rig, shared, 1); });
    stress(rig, shared, 2);
  }
  rig.free(shared);
  EXPECT_GT(rig.counters().recomputed_bytes, 0);
  EXPECT_GT(rig.counters().swapped_in_bytes, 0);
  rig.expect_empty();
}

}  // namespace

}  // namespace ebbtide
