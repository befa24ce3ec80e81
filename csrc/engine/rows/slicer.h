#pragma once

#include "engine/rows/row_inputs.h"

namespace ebbtide {

// Decides which row-wise operators run in blocks, and keeps the results that they have not made.
//
// A *deferred* storage is born dropped, and its recipe is a chain. An operator that reads it by
// rows extends that chain, so a recipe never reads a deferred storage. Any other access builds it.
//
// Not thread-safe: the engine's lock covers it.
class Slicer {
 public:
  struct Request {
    const OperatorInfo& info;
    Hash whole_kind = 0;  // of the operator, if it runs whole
    Hash key = 0;         // of the operator and its rows, but not their number
    Context context{};
    Bytes result = 0;
    Bytes scratch = 0;                // if it runs whole
    Bytes copied = 0;                 // its arguments that are no operands, for a chain that lasts
    std::optional<Operand> unread{};  // an argument that gives only its shape, in blocks
    bool deferrable = false;          // it has one result, and the engine could manage that
    bool in_graph = false;            // of a forward or a backward pass
    bool in_place = false;            // on its first operand
    bool forced = false;              // by a test
  };
  enum class Way {
    kWhole,
    kDeferred,
    kBuilt,  // deferred, and built at once, which leaves it a recipe
    kInBlocks,
  };

  explicit Slicer(Engine& engine) : engine_(engine) {}

  // Unless it answers kWhole, it fills in `inputs`. It may release the lock.
  Way choose(const Request& request, std::span<const Operand> operands, RowInputs& inputs);
  // These two make `chain` the recipe of a new storage, or of a deferred one that it changes. They
  // fail, and leave the chain to the caller, if that can no longer be done.
  Storage* defer(const Request& request, const RowInputs& inputs, std::unique_ptr<Replay>& chain);
  bool defer_in_place(const Operand& target, const RowInputs& inputs,
                      std::unique_ptr<Replay>& chain);

  // Builds the operands that are deferred, each as an operator of its own in the trace. Call it
  // before the operation begins. It may release the lock.
  void build_deferred(Operation& operation, std::span<const Operand> operands);

 private:
  struct Arguments {
    std::vector<Storage*> storages;  // null where the engine does not manage one
    Bytes size = 0;
    Bytes deferred = 0;  // the largest
    bool deferrable = true;
  };

  Arguments examine(const Request& request, std::span<const Operand> operands);
  Way way_for(const Request& request, const Arguments& arguments) const;
  bool attach_recipe(Storage& storage, const RowInputs& inputs, std::unique_ptr<Replay>& chain);
  void build(const Context& context, const std::shared_ptr<Version>& target);

  Engine& engine_;
};

}  // namespace ebbtide
