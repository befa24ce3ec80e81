// What an operator's schema says about the memory that it touches.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>

#include "simulator/core/shared_machine.h"

namespace ebbtide::sim {

using Values = c10::ArrayRef<c10::IValue>;

enum class Use { kRead, kOverwrite, kUpdate };

struct Signature {
  explicit Signature(const c10::OperatorHandle& op);

  bool is(std::initializer_list<std::string_view> names) const;

  // With no namespace or overload.
  std::string_view name;
  const c10::FunctionSchema& schema;
  std::vector<Use> uses;
  bool random;
  bool pointwise;
  // The host needs the values, for a result or for its shape.
  bool data_dependent;
  // A foreach operator or a fused optimizer: each index of its lists is independent.
  bool listwise;
};

// An operator's arguments, by name.
class Arguments {
 public:
  Arguments(const Signature& signature, Values values) : signature_(signature), values_(values) {}

  // None if the operator has no such argument.
  const c10::IValue& operator[](const char* name) const;
  // Undefined if it is absent.
  at::Tensor tensor(const char* name) const;

 private:
  const Signature& signature_;
  Values values_;
};

// Visits each defined tensor in a value.
void each_tensor(const c10::IValue& value, c10::function_ref<void(const at::Tensor&)> visit);
// Replaces each. A list is copied, since the caller may share it.
void map_tensors(c10::IValue& value, c10::function_ref<at::Tensor(const at::Tensor&)> map);

}  // namespace ebbtide::sim
