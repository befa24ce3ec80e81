#include "device/device_strategy.h"

#include <c10/util/ScopeExit.h>

#include "device/deferred_allocation.h"
#include "device/device_addresses.h"
#include "device/device_call.h"
#include "device/kernel_errors.h"
#include "dispatch/list_parts.h"
#include "engine_registry.h"
#include "replay/settings_gate.h"

namespace ebbtide {
namespace {

using Accelerators = std::span<Accelerator* const>;

constexpr std::int64_t kMostModes = 8;

// See dispatch/interceptor.h. The kernel is run again if the allocator fails.
class DeviceStrategy {
 public:
  // `has_result` is as for `rethrow_as_no_room`.
  DeviceStrategy(Accelerator& accelerator, const OperatorTraits& traits, c10::Stack& stack,
                 RunKernel run, bool has_result)
      : accelerator_(accelerator),
        device_(accelerator.device.id()),
        traits_(traits),
        stack_(stack),
        base_(stack.size() - traits.argument_count),
        run_(run),
        has_result_(has_result) {}

  // Only an outermost operator takes storages over: what a kernel makes inside is its scratch.
  void load(Call& call, bool outermost) {
    Operation& operation = call.operation();
    if (outermost) {
      operation.context = device_context();
      if (accelerator_.engine().phase() != Engine::Phase::kEntered) {
        accelerator_.cap.turn(operation.context.backward_of_block);
      }
      before_device_operator(accelerator_);
    }
    // Within another operator, that one's check covers its arguments, and all else counts as
    // written.
    const bool declared = traits_.declares_writes &&
                          (outermost || traits_.info.self_contained || !operation.info.builtin);
    Hash large = 0;  // which arguments are
    Operands operands;
    for (const OperatorTraits::Argument& argument : traits_.data_arguments) {
      const bool writes = declared ? argument.declared_written : argument.writes;
      for (c10::StorageImpl* storage : storages_in(values()[argument.index])) {
        auto operand = outermost ? manage(storage, writes, {}) : as_device_operand(storage, writes);
        if (!operand) continue;
        operand->overwrites = argument.index == output_argument();
        if (const c10::IValue& value = values()[argument.index]; value.isTensor())
          note_tensor(*operand, *value.toTensor().unsafeGetTensorImpl());
        operands.push_back(*operand);
        large = mix(large, argument.index);
      }
    }
    if (outermost && declared) begin_read_check(operands, large);
    capturing_ = outermost && accelerator_.device.capturing();
    TORCH_CHECK(!capturing_ || (operands.empty() && !accelerator_.backend.takes_over()),
                "ebbtide: a graph cannot be captured while a session manages ", device_,
                ", or over a tensor in swapped memory: it would keep addresses that change. Close "
                "the session first, or turn graph capture off.");
    if (!operands.empty()) accelerator_.engine().use(operation, operands);
  }

  void run(Call& call, bool outermost) {
    Operation& operation = call.operation();
    std::optional<InSelfContainedKernel> self_contained;
    if (traits_.info.self_contained) self_contained.emplace();
    // A built-in kernel has made room for the operators that it calls. If one of them cannot be
    // retried, its errors are left to that kernel's launch.
    const bool callers_part = operation.in_kernel && operation.info.builtin &&
                              (traits_.writes || traits_.oom_changes_algorithm || traits_.uses_rng);
    if (capturing_ || callers_part) return run_(stack_);

    if (outermost) copied_from_ = foreign_source_of_copy(traits_, values());
    records_ = outermost && may_record(traits_, accelerator_.engine());
    Launch& launch = described();
    if (records_ || launch.risk != Launch::Risk::kChangesArguments) arguments_ = values().vec();
    launch.kernel = [this] { attempt(); };
    if (!read_check_) return accelerator_.backend.launch(operation, launch);
    DeviceBackend& backend = accelerator_.backend;
    backend.with_read_checker(
        [&](ReadChecker& reads) { reads.before_kernel(operation, *read_check_); });
    backend.launch(operation, launch);
    backend.with_read_checker(
        [&](ReadChecker& reads) { reads.after_kernel(operation, *read_check_); });
  }

  void collect(Call& call, Operands& results) const {
    if (capturing_) return;
    DeviceBackend::Origin origin;
    if (!traits_.attaches_storage) {
      origin = {.maker = &call.operation(), .on_this_stream = traits_.info.builtin};
    }
    for (const c10::IValue& value : values()) add_results(value, origin, results);
    if (results.size() == 1 && copied_from_.size > 0)
      accelerator_.backend.note_copied_from(results.front(), copied_from_);
    if (records_ && traits_.repeatable) {
      for (const c10::IValue& value : traits_.repeatable->unreturned_results(arguments_))
        add_results(value, origin, results);
    }
    extend_addresses_past(accelerator_, call.operation());
  }

  std::optional<Recording> capture(const Operands& results) {
    if (!records_) return std::nullopt;
    const SettingsGate::Pass pass;
    return ebbtide::capture(traits_, std::move(arguments_), results,
                            rng_use_ ? &*rng_use_ : nullptr, &accelerator_.device);
  }

 private:
  c10::ArrayRef<c10::IValue> values() const { return c10::ArrayRef(stack_).slice(base_); }

  Launch& described() {
    if (!launch_) launch_ = describe_launch(traits_, values(), has_result_);
    return *launch_;
  }

  int output_argument() const {
    return traits_.repeatable ? traits_.repeatable->output_argument : -1;
  }

  void add_results(const c10::IValue& value, DeviceBackend::Origin origin,
                   Operands& results) const {
    for (c10::StorageImpl* storage : storages_in(value)) {
      std::optional<Operand> operand = manage(storage, true, origin);
      if (!operand) continue;
      if (value.isTensor()) {
        operand->touched = dense_part(*value.toTensor().unsafeGetTensorImpl(), operand->bytes);
        note_tensor(*operand, *value.toTensor().unsafeGetTensorImpl());
      }
      results.push_back(*operand);
    }
  }

  // Until the operator is trusted, all its arguments count as written.
  void begin_read_check(Operands& operands, Hash large) {
    std::vector<Operand> reads;
    for (const Operand& operand : operands) {
      const auto writes_it = [&](const Operand& other) {
        return other.writes && other.handle == operand.handle;
      };
      if (std::ranges::none_of(operands, writes_it)) reads.push_back(operand);
    }
    Hash signature = mix(described().family, large);
    for (const c10::IValue& value : values()) {
      // A small number may choose what it does.
      if (value.isInt() && value.toInt() >= -1 && value.toInt() < kMostModes)
        signature = mix(signature, value.toInt());
    }
    read_check_ = accelerator_.backend.with_read_checker([&](ReadChecker& checker) {
      return checker.begin(signature, std::move(reads), /*known=*/traits_.info.self_contained);
    });
    if (read_check_->trusts()) return;
    for (Operand& operand : operands) operand.writes = true;
  }

  Storages storages_in(const c10::IValue& value) const {
    Storages storages;
    add_storages(value, device_, storages);
    return storages;
  }

  void attempt() {
    const bool again = std::exchange(attempted_, true);
    if (again) {
      stack_.resize(base_);
      stack_.insert(stack_.end(), arguments_.begin(), arguments_.end());
    }
    std::optional<SettingsGate::Pass> pass;
    std::unique_lock<std::recursive_mutex> rng_lock;
    if (traits_.uses_rng) {
      pass.emplace();  // first, as a replay takes them
      rng_lock = std::unique_lock(device_rng_mutex(device_));
      rng_use_ ? rng_use_->rewind() : rng_use_.emplace().save_generator(traits_, values(), device_);
    }
    try {
      run_(stack_);
    } catch (const std::exception&) {
      rethrow_as_no_room(accelerator_.device, has_result_);
    }
  }

  Accelerator& accelerator_;
  const c10::Device device_;
  const OperatorTraits& traits_;
  c10::Stack& stack_;
  const std::size_t base_;
  const RunKernel run_;
  const bool has_result_;
  c10::Stack arguments_;  // for a retry or a recording
  os::Span copied_from_;
  std::optional<Launch> launch_;
  std::optional<RngUse> rng_use_;
  std::optional<ReadChecker::Check> read_check_;
  bool capturing_ = false;
  bool records_ = false;
  bool attempted_ = false;
};

// Intercepts the operator on each accelerator in turn, in nested scopes, and then runs its kernel.
void intercept_on_each(Accelerators accelerators, const OperatorTraits& traits, c10::Stack& stack,
                       RunKernel run) {
  if (accelerators.empty()) return run(stack);
  Accelerator& accelerator = *accelerators.front();
  const auto on_the_rest = [&](c10::Stack& part) {
    intercept_on_each(accelerators.subspan(1), traits, part, run);
  };
  const auto target = accelerator_of_result(torch::jit::last(stack, traits.argument_count));
  DeviceStrategy strategy(accelerator, traits, stack, on_the_rest,
                          !target || target == accelerator.device.id());
  const bool outermost = Call::current(accelerator.engine()) == nullptr;
  const auto afterwards = c10::make_scope_exit([&] {
    if (outermost && !traits.data_arguments.empty()) after_device_operator(accelerator);
  });
  try {
    intercept(accelerator.engine(), traits.info, strategy);
  } catch (const std::runtime_error&) {
    if (!outermost) remember_nested_error();
    throw;
  }
}

void run_disowning(Accelerators accelerators, const OperatorTraits& traits, c10::Stack& stack,
                   RunKernel run) {
  const auto disown_last = [&](int count) {
    Storages storages;
    for (Accelerator* accelerator : accelerators) {
      for (const c10::IValue& value : torch::jit::last(stack, count)) {
        add_storages(value, accelerator->device.id(), storages);
      }
    }
    disown(storages, traits.disowns);
  };
  disown_last(traits.argument_count);
  run(stack);
  disown_last(traits.result_count);
}

// Whether the host waits for the device in this call, and the program then has values from there.
bool reads_back(const OperatorTraits& traits, c10::ArrayRef<c10::IValue> arguments) {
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

void intercept_on_accelerators(const OperatorTraits& traits, c10::Stack& stack, RunKernel run) {
  const auto run_gated = [&](c10::Stack& part) {
    const SettingsGate::Pass pass;
    run(part);
  };
  const c10::ArrayRef<c10::IValue> arguments = torch::jit::last(stack, traits.argument_count);
  c10::SmallVector<Accelerator*, 2> involved;
  bool outermost = true;
  bool replaying = false;
  Bytes largest_list = kUnlimited;
  EngineRegistry::for_each_accelerator([&](Accelerator& each) {
    const Operation* running = Call::current_operation(each.engine());
    replaying = replaying || (running != nullptr && running->replay);
    if (!each.engine().has_work() || !involves(each.device, arguments)) return;
    involved.push_back(&each);
    outermost = outermost && running == nullptr;
    largest_list = std::min<Bytes>(largest_list, each.largest_list);
  });
  if (involved.empty()) return run_gated(stack);
  if (traits.disowns != nullptr) return run_disowning(involved, traits, stack, run);

  const bool shows_values = !replaying && reads_back(traits, arguments);
  const auto run_whole = [&](c10::Stack& part) {
    intercept_on_each(involved, traits, part, run_gated);
  };
  if (!outermost || (!defer_allocation(traits, stack, run) &&
                     !run_in_parts(traits, stack, largest_list, run_whole))) {
    run_whole(stack);
  }
  // The values may stem from a replay on any device.
  if (shows_values) {
    EngineRegistry::for_each_accelerator([](Accelerator& each) { each.backend.confirm_replays(); });
  }
}

}  // namespace ebbtide
