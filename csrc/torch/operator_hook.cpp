#include "operator_hook.h"

#include <c10/util/SmallVector.h>

#include <deque>

#include "call.h"
#include "engine.h"
#include "operator_traits.h"
#include "python_errors.h"
#include "storages.h"

namespace ebbtide {
namespace {

constexpr c10::DispatchKey kKey = c10::DispatchKey::BackendSelect;
constexpr c10::DispatchKeySet kKeysBelow(c10::DispatchKeySet::FULL_AFTER, kKey);

using Operands = c10::SmallVector<Operand, 8>;

void collect(const c10::IValue& value, bool writes, Operands& operands) {
  if (value.isTensor()) {
    const c10::TensorImpl* tensor = value.toTensor().unsafeGetTensorImpl();
    const auto operand = as_operand(tensor->unsafe_storage().unsafeGetStorageImpl(), writes);
    if (operand) operands.push_back(*operand);
  } else if (value.isList()) {
    for (const c10::IValue& item : value.toListRef()) collect(item, writes, operands);
  }
}

// The dispatcher tells of new operators under its own lock, so they wait here for the next call.
class NewOperators final : public c10::OpRegistrationListener {
 public:
  void onOperatorRegistered(const c10::OperatorHandle& op) override {
    const std::lock_guard lock(mutex_);
    names_.push_back(op.operator_name());
    any = true;
  }

  void onOperatorDeregistered(const c10::OperatorHandle& /*op*/) override {}

  std::vector<c10::OperatorName> take() {
    const std::lock_guard lock(mutex_);
    any = false;
    return std::exchange(names_, {});
  }

  static inline std::atomic<bool> any{false};

 private:
  std::mutex mutex_;
  std::vector<c10::OperatorName> names_;
};

void hook_new_operators();

class Hook final : public c10::OperatorKernel {
 public:
  Hook(const OperatorTraits* traits, std::optional<c10::SafeKernelFunction> displaced)
      : traits_(traits), displaced_(std::move(displaced)) {}

  // For an operator that was defined again, perhaps with another schema.
  void redefine(const OperatorTraits* traits) {
    traits_ = traits;
    displaces_ = false;  // that kernel went with the old definition
  }

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys, c10::Stack* stack) {
    if (!runtime().has_work()) return run(op, keys, stack);
    if (NewOperators::any.load(std::memory_order_acquire)) hook_new_operators();
    const OperatorTraits& traits = *traits_;
    if (current_call != nullptr) {
      use_arguments(*current_call, traits, *stack);
      return run(op, keys, stack);
    }
    try {
      run_outermost(traits, op, keys, stack);
    } catch (...) {
      rethrow_for_python();
    }
  }

 private:
  void run(const c10::OperatorHandle& op, c10::DispatchKeySet keys, c10::Stack* stack) const {
    if (displaces_.load(std::memory_order_relaxed) && displaced_)
      return displaced_->callBoxed(op, keys, stack);
    op.redispatchBoxed(keys & kKeysBelow, stack);
  }

  void run_outermost(const OperatorTraits& traits, const c10::OperatorHandle& op,
                     c10::DispatchKeySet keys, c10::Stack* stack) const {
    Call call(traits.info);
    current_call = &call;
    try {
      use_arguments(call, traits, *stack);
      run(op, keys, stack);
    } catch (...) {
      finish(call, {});
      throw;
    }
    Operands results;
    if (call.operation.begun || traits.attaches_storage) {
      for (auto value = stack->end() - traits.result_count; value != stack->end(); ++value) {
        collect(*value, true, results);
      }
    }
    finish(call, results);
  }

  static void use_arguments(Call& call, const OperatorTraits& traits, const c10::Stack& stack) {
    Operands operands;
    const auto first = stack.end() - traits.argument_count;
    for (const auto& [index, writes] : traits.data_arguments)
      collect(first[index], writes, operands);
    if (operands.empty()) return;
    try {
      runtime().use(call.prepared(), operands);
    } catch (...) {
      call.remember_failure();
      throw;
    }
  }

  static void finish(Call& call, std::span<const Operand> results) {
    current_call = nullptr;
    if (call.operation.begun) {
      runtime().end(call.operation, results);
    } else if (!results.empty()) {
      runtime().claim(results);
    }
    call.rethrow_failure();
  }

  std::atomic<const OperatorTraits*> traits_;
  // The factories and a few others have a kernel at this key, which picks their backend.
  std::optional<c10::SafeKernelFunction> displaced_;
  std::atomic<bool> displaces_ = true;
};

// Displacing a kernel draws a warning.
class IgnoreWarnings final : public c10::WarningHandler {
  void process(const c10::Warning& /*warning*/) override {}
};

// Never destroyed: an operator may be running on another thread when the process ends.
struct Registry {
  std::mutex mutex;
  NewOperators* listener = nullptr;
  std::deque<OperatorTraits> traits;
  std::unordered_map<c10::OperatorName, Hook*> hooks;
  std::vector<c10::RegistrationHandleRAII> handles;
};

Registry& registry() {
  static auto* const instance = new Registry;
  return *instance;
}

void hook_operator(Registry& registry, const c10::OperatorHandle& op) {
  const auto hooked = registry.hooks.find(op.operator_name());
  if (hooked != registry.hooks.end()) {
    hooked->second->redefine(&registry.traits.emplace_back(op));
    return;
  }
  if (!needs_hook(op)) return;
  std::optional<c10::SafeKernelFunction> displaced;
  if (op.hasKernelForDispatchKey(kKey)) displaced = op.getComputedKernelForDispatchKey(kKey);
  if (displaced && displaced->kernelFunction().isFallthrough()) displaced.reset();
  auto hook = std::make_unique<Hook>(&registry.traits.emplace_back(op), std::move(displaced));
  registry.hooks[op.operator_name()] = hook.get();
  registry.handles.push_back(c10::Dispatcher::singleton().registerImpl(
      op.operator_name(), kKey, c10::KernelFunction::makeFromBoxedFunctor(std::move(hook)),
      std::nullopt, nullptr, "registered by ebbtide"));
}

void hook_new_operators() {
  const std::lock_guard lock(registry().mutex);
  IgnoreWarnings ignore;
  const c10::WarningUtils::WarningHandlerGuard quiet(&ignore);
  for (const c10::OperatorName& name : registry().listener->take()) {
    if (const auto op = c10::Dispatcher::singleton().findSchema(name))
      hook_operator(registry(), *op);
  }
}

}  // namespace

void install_operator_hook() {
  auto listener = std::make_unique<NewOperators>();
  registry().listener = listener.get();
  // The dispatcher first reports every operator that it already has.
  registry().handles.push_back(
      c10::Dispatcher::singleton().addRegistrationListener(std::move(listener)));
  hook_new_operators();
}

}  // namespace ebbtide
