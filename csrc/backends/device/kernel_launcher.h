#pragma once

#include "backends/device/oom_handler.h"
#include "backends/device/operator_cost.h"

namespace ebbtide {

// One run of an operator's kernel.
struct Launch {
  // What running out of memory does to it.
  enum class Risk {
    kNone,              // it throws NoRoom and can be run again
    kChangesArguments,  // it throws, but may have changed an argument by then
    kChangesAlgorithm,  // it may carry on with another algorithm, and so give other bits
  };

  Hash signature = 0;  // of the operator and all that decides its sizes
  Risk risk = Risk::kNone;
  Bytes touched = 0;      // by its arguments
  Bytes guess = 0;        // at what it allocates, for its first run
  bool is_block = false;  // one of a chain's, whose `guess` is better than what it allocates in all
  std::function<void()> kernel;
};

// Runs kernels, whose allocations the engine does not see. It learns what each allocates and how
// long it takes, and makes that room beforehand. The engine's lock covers it, and is released while
// a kernel runs.
class KernelLauncher {
 public:
  KernelLauncher(DeviceContext& context, Loans& loans, Defragmenter& defragmenter, OomHandler& oom)
      : context_(context),
        engine_(context.engine),
        loans_(loans),
        defragmenter_(defragmenter),
        oom_(oom) {}

  void launch(Operation& operation, const Launch& launch);
  void forget_costs() { costs_.clear(); }

 private:
  std::shared_ptr<OperatorCost> cost_of(const Launch& launch);
  void reserve_for_kernel(Operation& operation, const Launch& launch, const OperatorCost& cost);
  void restore_arguments(Operation& operation);
  void run(Operation& operation, const Launch& launch, OperatorCost* sampled);

  DeviceContext& context_;
  Engine& engine_;
  Loans& loans_;
  Defragmenter& defragmenter_;
  OomHandler& oom_;
  std::unordered_map<Hash, std::shared_ptr<OperatorCost>> costs_;
};

}  // namespace ebbtide
