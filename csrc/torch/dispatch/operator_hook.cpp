#include "dispatch/operator_hook.h"

#include <c10/util/ScopeExit.h>

#include <deque>

#include "compat.h"
#include "dispatch/boxed_hook.h"
#include "dispatch/interceptor.h"
#include "dispatch/typed_hooks.h"

namespace ebbtide {
namespace {

std::atomic<bool> any_new{false};

class NewOperators final : public c10::OpRegistrationListener {
 public:
  void onOperatorRegistered(const c10::OperatorHandle& op) override {
    const std::lock_guard lock(mutex_);
    names_.push_back(op.operator_name());
    any_new = true;
  }

  void onOperatorDeregistered(const c10::OperatorHandle& op) override {
    const std::lock_guard lock(mutex_);
    removed_.push_back(op.operator_name());
  }

  std::vector<c10::OperatorName> take_removed() {
    const std::lock_guard lock(mutex_);
    return std::exchange(removed_, {});
  }

  std::vector<c10::OperatorName> pending() {
    const std::lock_guard lock(mutex_);
    return names_;
  }

  // Only once they are hooked, or another thread could call one of them first. The indices are into
  // `pending`, in ascending order.
  void remove(const std::vector<std::size_t>& hooked) {
    const std::lock_guard lock(mutex_);
    for (auto index = hooked.rbegin(); index != hooked.rend(); ++index) {
      names_.erase(names_.begin() + static_cast<std::ptrdiff_t>(*index));
    }
    any_new = !names_.empty();
  }

 private:
  std::mutex mutex_;
  std::vector<c10::OperatorName> names_;
  std::vector<c10::OperatorName> removed_;
};

// Displacing a kernel draws a warning.
class IgnoreWarnings final : public c10::WarningHandler {
  void process(const c10::Warning& /*warning*/) override {}
};

class Registry {
 public:
  // The dispatcher first reports every operator that it already has.
  Registry()
      : listener_(new NewOperators),
        listening_(c10::Dispatcher::singleton().addRegistrationListener(
            std::unique_ptr<NewOperators>(listener_))) {}

  void unhook_removed() {
    const std::lock_guard lock(mutex_);
    for (const c10::OperatorName& name : listener_->take_removed()) {
      if (c10::Dispatcher::singleton().findSchema(name)) continue;
      boxed_.erase(name);
      handles_.erase(name);
    }
  }

  // With a name, only its overloads that take tensors.
  void hook_new(const std::string* only = nullptr) {
    const std::lock_guard lock(mutex_);
    IgnoreWarnings ignore;
    const c10::WarningUtils::WarningHandlerGuard quiet(&ignore);
    const std::vector<c10::OperatorName> names = listener_->pending();
    std::vector<std::size_t> hooked;
    const auto tidy = c10::make_scope_exit([&] { listener_->remove(hooked); });
    for (std::size_t i = 0; i < names.size(); ++i) {
      if (only != nullptr && names[i].name != *only) continue;
      const auto op = c10::Dispatcher::singleton().findSchema(names[i]);
      if (only != nullptr && op && !takes_tensors(op->schema())) continue;
      hooked.push_back(i);
      if (op) hook(*op);
    }
  }

 private:
  void hook(const c10::OperatorHandle& op) {
    if (const auto known = boxed_.find(op.operator_name()); known != boxed_.end()) {
      known->second->redefine(traits_.emplace_back(op));
    } else if (needs_hook(op)) {
      handles_.insert_or_assign(op.operator_name(),
                                c10::Dispatcher::singleton().registerImpl(
                                    op.operator_name(), kHookKey, make_hook(op), std::nullopt,
                                    nullptr, "registered by ebbtide"));
    }
  }

  c10::KernelFunction make_hook(const c10::OperatorHandle& op) {
    // The factories and a few others have a kernel at this key, which picks their backend.
    std::optional<c10::SafeKernelFunction> displaced;
    if (op.hasKernelForDispatchKey(kHookKey) &&
        op.dumpComputedTable().find("BackendSelect: fallthrough") == std::string::npos) {
      displaced = op.getComputedKernelForDispatchKey(kHookKey);
    }
    const OperatorTraits& traits = traits_.emplace_back(op);
    const c10::KernelFunction* unboxed = displaced ? compat::kernel_of(*displaced) : nullptr;
    auto boxed = std::make_unique<BoxedHook>(traits, displaced);
    if (!displaced || unboxed != nullptr) {
      if (auto typed = make_typed_hook(op, traits, unboxed, *boxed)) {
        behind_typed_.push_back(std::move(boxed));
        return *typed;
      }
    }
    boxed_[op.operator_name()] = boxed.get();
    return c10::KernelFunction::makeFromBoxedFunctor(std::move(boxed));
  }

  std::mutex mutex_;
  NewOperators* listener_;  // the dispatcher owns it
  c10::RegistrationHandleRAII listening_;
  std::deque<OperatorTraits> traits_;
  std::unordered_map<c10::OperatorName, BoxedHook*> boxed_;
  std::vector<std::unique_ptr<BoxedHook>> behind_typed_;
  std::unordered_map<c10::OperatorName, c10::RegistrationHandleRAII> handles_;
};

// Never destroyed: an operator may be running on another thread when the process ends.
std::atomic<Registry*> registry = nullptr;

}  // namespace

void install_operator_hook() {
  registry = new Registry;
  registry.load()->hook_new();
}

void hook_new_operators() {
  if (any_new.load(std::memory_order_acquire)) registry.load()->hook_new();
}

void unhook_removed_operators() {
  if (registry != nullptr) registry.load()->unhook_removed();
}

void hook_new_operator(const std::string& name) {
  if (any_new.load(std::memory_order_acquire) && registry != nullptr) {
    registry.load()->hook_new(&name);
  }
}

}  // namespace ebbtide
