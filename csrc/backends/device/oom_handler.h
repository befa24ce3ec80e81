#pragma once

#include "backends/device/defragmenter.h"
#include "backends/device/loans.h"
#include "base/errors.h"

namespace ebbtide {

// Answers the allocator's out-of-memory errors on one device, by evicting and trying again. The
// engine's lock covers it.
class OomHandler {
 public:
  OomHandler(DeviceContext& context, Loans& loans, Defragmenter& defragmenter)
      : context_(context), loans_(loans), defragmenter_(defragmenter) {}

  // Calls `work` until it throws no NoRoom for this device, evicting more each time. Throws
  // BudgetError. Before that a budget grows if it can, unless the caller can do without the work.
  enum class Need { kRequired, kOptional };
  void retry_on_oom(Operation& operation, const std::function<void()>& work,
                    Need need = Need::kRequired);
  bool may_grow_for(const Operation& operation) const;
  // Lifts the allocator's cap for `work`, and grows the budget to what it took.
  void grow_for(const std::function<void()>& work);
  // The error for an allocation that no eviction has helped.
  BudgetError out_of_memory(Operation& operation, Bytes requested);

  // The allocator's failures that reached the engine. A library has swallowed any others.
  std::int64_t failures_seen = 0;

 private:
  struct Progress {
    int attempts = 0;
    int for_small = 0;  // those do not count among the attempts
    bool moved_arguments = false;
    bool compacted = false;
  };

  bool evict_more(Operation& operation, Progress& progress, Bytes requested);
  bool make_room_for_small(Bytes requested, int attempts);

  DeviceContext& context_;
  Loans& loans_;
  Defragmenter& defragmenter_;
  int lifts_ = 0;                        // calls of `grow_for` under way
  std::exception_ptr eviction_failure_;  // in the last attempt
};

}  // namespace ebbtide
