#include "device/device_hook.h"

#include "cpu/storages.h"
#include "device/allocator_cap.h"
#include "device/deferred_allocation.h"
#include "device/device_addresses.h"
#include "device/device_call.h"
#include "device/device_storages.h"
#include "device/kernel_errors.h"
#include "dispatch/list_parts.h"
#include "dispatch/regions.h"
#include "python/origins.h"
#include "python/python_errors.h"
#include "replay/capture.h"
#include "replay/generators.h"

namespace ebbtide {
namespace {

using Run = c10::function_ref<void(c10::Stack&)>;
using Operands = c10::SmallVector<Operand, 8>;

class DeviceInterception {
 public:
  DeviceInterception(const OperatorTraits& traits, c10::Stack& stack, Run run)
      : accelerator_(*Accelerator::get()),
        traits_(traits),
        stack_(stack),
        base_(stack.size() - traits.argument_count),
        run_(run) {}

  // Only an outermost operator takes storages over: what a kernel makes inside is its scratch.
  void run_outermost() {
    Operation operation(traits_.info);
    operation.context = device_context();
    if (!accelerator_.entered) switch_cap(operation.context.backward_of_block);
    before_device_operator();
    current_device_operation = &operation;
    std::exception_ptr failure;
    Operands results;
    std::optional<Recording> recording;
    try {
      const Operands operands = collect_arguments(true);
      if (accelerator_.device.capturing()) {
        refuse_capture(operands);
        run_(stack_);
      } else {
        if (!operands.empty()) accelerator_.runtime.use(operation, operands);
        const bool records =
            traits_.repeatable && accelerator_.runtime.recomputes() && in_forward_pass();
        launch(operation, records);
        results = collect_results(operation);
        extend_addresses_past(operation);
        if (records) {
          recording = capture(traits_, std::move(saved_), results, rng_use_ ? &*rng_use_ : nullptr,
                              &accelerator_.device);
        }
      }
    } catch (...) {
      failure = std::current_exception();
    }
    current_device_operation = nullptr;
    if (operation.begun) {
      accelerator_.runtime.end(operation, results, recording ? &*recording : nullptr);
      note_origin(accelerator_.runtime, operation);
    }
    if (!traits_.data_arguments.empty()) after_device_operator();
    if (failure) std::rethrow_exception(failure);
  }

  void run_within(Operation& operation) {
    const Operands operands = collect_arguments(false);
    if (!operands.empty()) accelerator_.runtime.use(operation, operands);
    // A built-in kernel has made room for its parts, and answers for those that cannot run again.
    if (operation.in_kernel && operation.info.builtin &&
        (traits_.writes || traits_.oom_changes_algorithm || traits_.uses_rng)) {
      return run_(stack_);
    }
    launch(operation, false);
  }

 private:
  c10::ArrayRef<c10::IValue> values() const { return c10::ArrayRef(stack_).slice(base_); }

  Operands collect_arguments(bool take_over) const {
    Operands operands;
    for (const auto& [index, writes] : traits_.data_arguments) {
      Storages storages;
      add_storages(values()[index], accelerator_.device.id(), storages);
      for (c10::StorageImpl* storage : storages) {
        const auto operand =
            take_over ? manage(storage, writes, {}) : as_device_operand(storage, writes);
        if (operand) operands.push_back(*operand);
      }
    }
    return operands;
  }

  Operands collect_results(Operation& operation) const {
    DeviceRuntime::Origin origin;
    if (!traits_.attaches_storage)
      origin = {.maker = &operation, .on_this_stream = traits_.info.builtin};
    Operands operands;
    for (const c10::IValue& value : values()) {
      Storages storages;
      add_storages(value, accelerator_.device.id(), storages);
      for (c10::StorageImpl* storage : storages) {
        std::optional<Operand> operand = manage(storage, true, origin);
        if (!operand) continue;
        if (value.isTensor())
          operand->touched = dense_part(*value.toTensor().unsafeGetTensorImpl(), operand->bytes);
        operands.push_back(*operand);
      }
    }
    return operands;
  }

  void launch(Operation& operation, bool keep_arguments) {
    Launch launch = describe_launch(traits_, values());
    if (keep_arguments || launch.risk != Launch::Risk::kChangesArguments) saved_ = values().vec();
    launch.kernel = [this] { attempt(); };
    accelerator_.runtime.launch(operation, launch);
  }

  void attempt() {
    const bool again = std::exchange(attempted_, true);
    if (again) {
      stack_.resize(base_);
      stack_.insert(stack_.end(), saved_.begin(), saved_.end());
    }
    std::unique_lock<std::recursive_mutex> rng_lock;
    if (traits_.uses_rng) {
      rng_lock = std::unique_lock(device_rng_mutex());
      if (again) rng_use_->rewind();
      if (!again) rng_use_.emplace().save_generator(traits_, values(), accelerator_.device.id());
    }
    try {
      run_(stack_);
    } catch (const std::exception&) {
      rethrow_as_no_room(accelerator_.device.id());
    }
  }

  void refuse_capture(const Operands& operands) const {
    TORCH_CHECK(operands.empty() && !accelerator_.runtime.takes_over(),
                "ebbtide: a graph cannot be captured while a session manages ",
                accelerator_.device.id(),
                ", or over a tensor in swapped memory: it would keep addresses that change. Close "
                "the session first, or turn graph capture off.");
  }

  Accelerator& accelerator_;
  const OperatorTraits& traits_;
  c10::Stack& stack_;
  const std::size_t base_;
  const Run run_;
  c10::Stack saved_;
  std::optional<RngUse> rng_use_;
  bool attempted_ = false;
};

void run_disowning(const OperatorTraits& traits, c10::Stack& stack, Run run) {
  const auto disown_last = [&](int count) {
    Storages storages;
    for (const c10::IValue& value : torch::jit::last(stack, count)) {
      add_storages(value, Accelerator::get()->device.id(), storages);
    }
    disown(storages, traits.disowns);
  };
  disown_last(traits.argument_count);
  run(stack);
  disown_last(traits.result_count);
}

void run_intercepted(const OperatorTraits& traits, c10::Stack& stack, Run run) {
  if (Operation* operation = current_device_operation) {
    try {
      return DeviceInterception(traits, stack, run).run_within(*operation);
    } catch (const std::runtime_error&) {
      remember_nested_error();
      throw;
    }
  }
  const auto run_whole = [&](c10::Stack& part) {
    DeviceInterception(traits, part, run).run_outermost();
  };
  try {
    if (defer_allocation(traits, stack, run)) return;
    if (!run_in_parts(traits, stack, Accelerator::get()->largest_list, run_whole)) run_whole(stack);
  } catch (...) {
    rethrow_for_python();
  }
}

// Whether the host waits for the device in this call, and the program then has values from there.
bool reads_back(const OperatorTraits& traits, c10::ArrayRef<c10::IValue> arguments) {
  if (current_device_operation != nullptr && current_device_operation->replay) return false;
  if (traits.returns_a_value) return true;
  if (traits.non_blocking_argument < 0 || arguments[traits.non_blocking_argument].toBool()) {
    return false;
  }
  // A copy's target is its first argument, or else is given as a device.
  if (traits.writes) return arguments.front().toTensor().is_cpu();
  return std::ranges::any_of(arguments, [](const c10::IValue& value) {
    return value.isDevice() && value.toDevice().is_cpu();
  });
}

}  // namespace

void intercept_on_device(const OperatorTraits& traits, c10::Stack& stack, Run run) {
  Accelerator& accelerator = *Accelerator::get();
  const c10::ArrayRef<c10::IValue> arguments = torch::jit::last(stack, traits.argument_count);
  if (EngineWork::active() || !involves(accelerator.device, arguments)) return run(stack);
  if (traits.disowns != nullptr) return run_disowning(traits, stack, run);
  const bool shows_values = reads_back(traits, arguments);
  run_intercepted(traits, stack, run);
  if (shows_values) accelerator.runtime.confirm_replays();
}

}  // namespace ebbtide
