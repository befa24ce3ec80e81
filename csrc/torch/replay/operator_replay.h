#pragma once

#include <ATen/core/Generator.h>

#include <variant>

#include "dispatch/operator_traits.h"
#include "replay/kernel_settings.h"
#include "replay/tensor_copy.h"

namespace ebbtide {

// One call of a repeatable operator. It holds no managed storage, so it keeps no tensor alive.
class OperatorReplay final : public Replay {
 public:
  struct ShapeOnly {};
  struct Output {
    Bytes size = 0;
  };
  struct TensorArgument {
    int argument;
    int item;  // in a list, or else -1
    TensorLayout layout;
    std::variant<ShapeOnly, std::size_t, Snapshot, DeviceSnapshot, Output>
        source;  // the number is an input's
  };
  struct Arguments {
    c10::Stack others;  // with None in place of each tensor
    std::vector<TensorArgument> tensors;
    std::vector<c10::Storage> foreign;  // by input; null for a managed one
    std::optional<at::Generator> generator;
    TorchDevice* device = nullptr;  // that it ran on
  };

  OperatorReplay(const OperatorTraits& traits, const Repeatable& how, Arguments arguments);
  ~OperatorReplay() override;

  const OperatorInfo& info() const override { return traits_.info; }
  Bytes footprint() const override { return footprint_; }
  bool needs_other_settings() const override { return settings_.differ(); }
  bool owes_copies() const override;
  bool make_copies() override;
  Foreign foreign_input(std::size_t input) const override;
  void run(std::span<const os::Span> inputs, Operation& operation,
           const Results& results) const override;

 private:
  c10::Storage storage_of(const TensorArgument& tensor, std::span<const c10::Storage> inputs,
                          std::vector<Snapshot>& copies) const;
  void call_in_ram(c10::Stack& stack, Operation& operation, const Results& results) const;
  void call_on_device(c10::Stack& stack, Operation& operation, const Results& results) const;
  void allocate_outputs(c10::Stack& stack) const;
  c10::Stack make_stack(std::span<const os::Span> inputs, std::vector<Snapshot>& copies) const;

  const OperatorTraits& traits_;
  const Repeatable& how_;
  Arguments arguments_;
  const RecordedSettings settings_;
  Bytes footprint_;
};

// Replays die under the engine's lock, and freeing a foreign storage may need the GIL. So theirs
// wait for this, which must be called without that lock.
void free_foreign_inputs();
void free_later(c10::Storage storage);

}  // namespace ebbtide
