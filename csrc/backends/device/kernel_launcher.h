#pragma once

#include "backends/device/cost_model.h"
#include "backends/device/oom_handler.h"

namespace ebbtide {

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
  // Returns false if the kernel cannot be retried, and may not find its room.
  bool reserve_for_kernel(Operation& operation, const Launch& launch, const OperatorCost& cost);
  bool prove_room(Operation& operation, Bytes room);
  void restore_arguments(Operation& operation);
  void run(Operation& operation, const Launch& launch, OperatorCost* sampled);

  DeviceContext& context_;
  Engine& engine_;
  Loans& loans_;
  Defragmenter& defragmenter_;
  OomHandler& oom_;
  CostModel costs_;
};

}  // namespace ebbtide
