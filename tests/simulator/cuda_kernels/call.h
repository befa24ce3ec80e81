#pragma once

#include <span>

#include "simulator/kernels/footprint.h"

namespace ebbtide::sim {

// One run of an operator on a device.
struct Call {
  const c10::OperatorHandle& op;
  const Signature& signature;
  c10::Stack arguments;
  c10::Device device = c10::kCUDA;
  StreamId stream = kDefaultStream;
  // Zero unless it drew random numbers.
  uint64_t seed = 0;
  // Whether its results must differ from the right ones.
  bool corrupted = false;

  Arguments named() const { return {signature, arguments}; }
  // If not, the result is one of the arguments.
  bool is_new(size_t result) const {
    return signature.schema.returns()[result].alias_info() == nullptr;
  }
};

using Results = std::span<c10::IValue>;

}  // namespace ebbtide::sim
