#include "replay/operator_replay.h"

#include <ATen/ops/empty.h>

#include <c10/core/DeviceGuard.h>
#include <c10/util/ScopeExit.h>

#include "cpu/storages.h"
#include "device/device_call.h"
#include "device/device_storages.h"
#include "dispatch/call.h"
#include "engine_registry.h"
#include "replay/generators.h"

namespace ebbtide {
namespace {

constexpr Bytes kGeneratorSize = 5 * kKiB;

// A list with no lock, which a fork could leave held.
struct Leftover {
  c10::Storage storage;
  Leftover* next;
};
std::atomic<Leftover*> leftovers{nullptr};

void put(c10::Stack& stack, const OperatorReplay::TensorArgument& place, c10::IValue tensor) {
  if (place.item < 0) {
    stack[place.argument] = std::move(tensor);
  } else {
    stack[place.argument].toList().set(place.item, std::move(tensor));
  }
}

}  // namespace

void free_later(c10::Storage storage) {
  auto* leftover = new (std::nothrow) Leftover{std::move(storage), leftovers.load()};
  while (leftover != nullptr && !leftovers.compare_exchange_weak(leftover->next, leftover)) {
  }
}

void free_foreign_inputs() {
  if (leftovers.load(std::memory_order_relaxed) == nullptr) return;
  for (Leftover* first = leftovers.exchange(nullptr); first != nullptr;) {
    delete std::exchange(first, first->next);
  }
}

OperatorReplay::OperatorReplay(const OperatorTraits& traits, const Repeatable& how,
                               Arguments arguments)
    : traits_(traits),
      how_(how),
      arguments_(std::move(arguments)),
      settings_(arguments_.device == nullptr),
      footprint_(static_cast<Bytes>(sizeof(*this) +
                                    arguments_.others.capacity() * sizeof(c10::IValue) +
                                    arguments_.tensors.capacity() * sizeof(TensorArgument))) {
  if (arguments_.generator) footprint_ += kGeneratorSize;
  for (const TensorArgument& tensor : arguments_.tensors) {
    if (const auto* copy = std::get_if<Snapshot>(&tensor.source)) footprint_ += copy->bytes().size;
    if (const auto* copy = std::get_if<DeviceSnapshot>(&tensor.source))
      footprint_ += copy->original.size;
  }
}

OperatorReplay::~OperatorReplay() {
  for (c10::Storage& storage : arguments_.foreign) {
    if (storage) free_later(std::move(storage));
  }
}

Replay::Foreign OperatorReplay::foreign_input(std::size_t input) const {
  const c10::Storage& storage = arguments_.foreign[input];
  return {bytes_of(*storage.unsafeGetStorageImpl()), storage.use_count()};
}

bool OperatorReplay::owes_copies() const {
  return std::ranges::any_of(arguments_.tensors, [](const TensorArgument& tensor) {
    return std::holds_alternative<DeviceSnapshot>(tensor.source);
  });
}

bool OperatorReplay::make_copies() {
  std::vector<Device::Copy> copies;
  TorchDevice* device = arguments_.device;
  try {
    for (TensorArgument& tensor : arguments_.tensors) {
      auto* snapshot = std::get_if<DeviceSnapshot>(&tensor.source);
      if (snapshot == nullptr || snapshot->original.size == 0) continue;
      copies.push_back(snapshot->allocate(*device));
    }
    if (!copies.empty()) device->copy_within(copies, device->current_stream());
  } catch (const std::exception&) {
    return false;
  }
  return true;
}

c10::Storage OperatorReplay::storage_of(const TensorArgument& tensor,
                                        std::span<const c10::Storage> inputs,
                                        std::vector<Snapshot>& copies) const {
  if (const auto* input = std::get_if<std::size_t>(&tensor.source)) return inputs[*input];
  // The kernel may change it, as batch norm does its statistics.
  if (const auto* copy = std::get_if<Snapshot>(&tensor.source)) {
    return borrow(copies.emplace_back(copy->bytes()).bytes());
  }
  if (tensor.layout.on_cpu()) return borrow({});
  // On a device it is used as it is: a batch norm that changes its statistics does not read them.
  const auto* snapshot = std::get_if<DeviceSnapshot>(&tensor.source);
  if (snapshot == nullptr || !snapshot->copy) return arguments_.device->borrow_nothing();
  snapshot->copy->prepare_write();
  return arguments_.device->borrow(snapshot->copy->data(), snapshot->original.size);
}

c10::Stack OperatorReplay::make_stack(std::span<const os::Span> inputs,
                                      std::vector<Snapshot>& copies) const {
  const TorchDevice* device = arguments_.device;
  std::vector<c10::Storage> storages;
  for (const os::Span bytes : inputs) {
    storages.push_back(device != nullptr ? device->borrow(DeviceBlock::named(bytes.data).data(),
                                                          bytes.size, bytes.data)
                                         : borrow(bytes));
  }
  c10::Stack stack = arguments_.others;
  for (c10::IValue& value : stack) {
    if (value.isList()) value = value.toList().copy();
  }
  for (const TensorArgument& source : arguments_.tensors) {
    if (std::holds_alternative<Output>(source.source)) continue;
    put(stack, source, source.layout.over(storage_of(source, storages, copies), device));
  }
  if (arguments_.generator && !how_.uses_default_rng) {
    if (how_.inserts_generator) stack.emplace(stack.begin() + how_.generator);
    stack[how_.generator] = arguments_.generator->clone();
  }
  return stack;
}

void OperatorReplay::run(std::span<const os::Span> inputs, Operation& operation,
                         const Results& results) const {
  // It turns gradients on, so the settings come after it.
  const Undisturbed direct;
  const RecordedSettings::Applied settings(settings_);
  std::vector<Snapshot> copies;
  c10::Stack stack = make_stack(inputs, copies);
  arguments_.device != nullptr ? call_on_device(stack, operation, results)
                               : call_in_ram(stack, operation, results);
}

void OperatorReplay::call_in_ram(c10::Stack& stack, Operation& operation,
                                 const Results& results) const {
  Call call(cpu_engine(), operation);
  const auto free_results = c10::make_scope_exit([&] { stack.clear(); });
  c10::IValue filled = how_.fills_noise ? stack[1] : c10::IValue();
  try {
    how_.op.callBoxed(stack);
  } catch (...) {
    call.remember_failure();
  }
  call.rethrow_failure();
  stack.push_back(std::move(filled));
  std::vector<os::Span> made;
  for (const c10::IValue& value : stack) {
    if (!value.isTensor() || !value.toTensor().has_storage()) continue;
    const os::Span bytes = bytes_of(*value.toTensor().storage().unsafeGetStorageImpl());
    if (bytes.size >= smallest_in_ram) made.push_back(bytes);
  }
  results(made);
}

void OperatorReplay::allocate_outputs(c10::Stack& stack) const {
  const auto bytes = at::TensorOptions(arguments_.device->id()).dtype(at::kByte);
  for (const TensorArgument& tensor : arguments_.tensors) {
    if (const auto* output = std::get_if<Output>(&tensor.source)) {
      put(stack, tensor,
          tensor.layout.over(at::empty({output->size}, bytes).storage(), arguments_.device));
    }
  }
}

void OperatorReplay::call_on_device(c10::Stack& stack, Operation& operation,
                                    const Results& results) const {
  const Call call(EngineRegistry::find(arguments_.device->id())->engine(), operation);
  const auto free_results = c10::make_scope_exit([&] { stack.clear(); });
  const c10::DeviceGuard there(arguments_.device->id());
  allocate_outputs(stack);
  const c10::Stack unreturned = how_.unreturned_results(stack);
  {
    std::optional<DefaultRngOverride> rng;
    if (how_.uses_default_rng && arguments_.generator)
      rng.emplace(arguments_.device->id(), *arguments_.generator);
    how_.op.callBoxed(stack);
  }
  stack.insert(stack.end(), unreturned.begin(), unreturned.end());
  Storages storages;
  for (const c10::IValue& value : stack) add_storages(value, arguments_.device->id(), storages);
  std::vector<os::Span> made;
  for (c10::StorageImpl* storage : storages) {
    const c10::DataPtr& pointer = pointer_of(storage);
    if (const auto operand = manage(storage, true, {.maker = &operation, .on_this_stream = true})) {
      made.push_back(operand->bytes);
    } else if (pointer.get_deleter() == &end_borrowing && pointer.get_context() != nullptr) {
      made.push_back(static_cast<DeviceBlock*>(pointer.get_context())->name());
    }
  }
  results(made);
}

}  // namespace ebbtide
