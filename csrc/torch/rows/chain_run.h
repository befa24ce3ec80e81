#pragma once

#include "rows/block_evaluator.h"

namespace ebbtide {

// Runs all of a chain's blocks within an operation that has loaded its leaves, and returns its last
// operator's results, flat. If `into` has bytes, the one result goes there.
//
// Now and then it also computes a sample in a block that starts elsewhere, and compares the two.
Tensors run_chain(const Place& place, Operation& operation, const BlockSchedule& schedule,
                  os::Span into = {});
// The same with no sample, for a proof, which compares all of the result.
Tensors run_chain_unchecked(const Place& place, Operation& operation,
                            const BlockSchedule& schedule);

// A chain as the recipe of a deferred storage.
class RowReplay final : public Replay, private RowChain {
 public:
  RowReplay(const Place& place, BlockSchedule schedule)
      : place_(place), schedule_(std::move(schedule)) {}

  const BlockSchedule& schedule() const { return schedule_; }

  const OperatorInfo& info() const override { return schedule_.root()->call.traits->info; }
  Bytes footprint() const override;
  bool needs_other_settings() const override { return schedule_.root()->settings.differ(); }
  Foreign foreign_input(std::size_t /*input*/) const override { return {}; }  // it has none
  const RowChain* rows() const override { return this; }
  void run(std::span<const os::Span> inputs, Operation& operation,
           const Results& results) const override;

 private:
  std::shared_ptr<const RowNode> root() const override { return schedule_.root(); }
  Bytes result_bytes() const override { return schedule_.result_bytes(); }
  Bytes scratch_bytes() const override { return schedule_.scratch_bytes(); }
  bool can_overwrite(const Version& leaf) const override { return schedule_.can_overwrite(leaf); }

  const Place place_;
  const BlockSchedule schedule_;
};

}  // namespace ebbtide
