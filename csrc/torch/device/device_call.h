#pragma once

#include <c10/util/SmallVector.h>

#include "backends/device/kernel_launcher.h"
#include "device/torch_device.h"
#include "dispatch/operator_traits.h"

namespace ebbtide {

using Storages = c10::SmallVector<c10::StorageImpl*, 8>;

// Adds the storages on that device of the tensors in `value`, and of those inside sparse ones.
void add_storages(const c10::IValue& value, c10::Device device, Storages& storages);
bool involves(const TorchDevice& device, c10::ArrayRef<c10::IValue> arguments);
// The accelerator that a call names, or else that its first tensor on one is on.
std::optional<c10::Device> accelerator_of_result(c10::ArrayRef<c10::IValue> arguments);

// The product of the operator's list of sizes, as factories and `resize_` take.
std::optional<std::int64_t> elements_asked_for(const OperatorTraits& traits,
                                               c10::ArrayRef<c10::IValue> arguments);

// What a copy reads, if that is contiguous memory of the host which torch did not allocate.
os::Span foreign_source_of_copy(const OperatorTraits& traits, c10::ArrayRef<c10::IValue> arguments);

// Fills in all but the kernel. `has_result` says whether that is on the device in question.
Launch describe_launch(const OperatorTraits& traits, c10::ArrayRef<c10::IValue> arguments,
                       bool has_result);

}  // namespace ebbtide
