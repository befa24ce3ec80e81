#include "dispatch/usage_watch.h"

#include <ATen/Parallel.h>
#include <c10/core/InferenceMode.h>
#include <c10/util/ScopeExit.h>
#include <pybind11/stl.h>

#include <algorithm>
#include <array>

#include "cpu/storages.h"
#include "device/device_call.h"
#include "dispatch/call.h"
#include "dispatch/operator_hook.h"
#include "dispatch/regions.h"
#include "engine_registry.h"
#include "python/without_gil.h"
#include "replay/capture.h"

namespace ebbtide {
namespace {

namespace py = pybind11;

using Values = c10::ArrayRef<c10::IValue>;

// The CPU, and accelerators by their index: a process has one type of them.
class DeviceSet {
 public:
  bool contains(c10::Device device) const { return members_[slot(device)]; }

  void insert(c10::Device device) {
    if (!device.is_cpu()) type_ = device.type();
    members_[slot(device)] = true;
  }

  // Empties the set.
  std::vector<std::string> take_names() {
    std::vector<std::string> names;
    for (std::size_t i = 0; i < members_.size(); ++i) {
      if (!members_[i] || !members_[i].exchange(false)) continue;
      names.push_back(i == 0 ? "cpu"
                             : c10::Device(type_, static_cast<c10::DeviceIndex>(i - 1)).str());
    }
    return names;
  }

 private:
  static constexpr int kMostAccelerators = EngineRegistry::kMostAccelerators;

  static int slot(c10::Device device) {
    return device.is_cpu() ? 0 : 1 + std::clamp<int>(device.index(), 0, kMostAccelerators - 1);
  }

  std::array<std::atomic<bool>, 1 + kMostAccelerators> members_{};
  std::atomic<c10::DeviceType> type_{c10::kCPU};
};

DeviceSet trained_on;
DeviceSet reported_devices;
py::handle on_first_use;  // under the GIL
std::atomic<bool> any_tensor_in_ram_counts{false};
class InWatchedOperator : public ThreadFlag<InWatchedOperator> {};

c10::StorageImpl* raw_storage(const at::Tensor& tensor) {
  return tensor.unsafeGetTensorImpl()->unsafe_storage().unsafeGetStorageImpl();
}

std::optional<c10::Device> home_if_large(const at::Tensor& tensor) {
  const c10::StorageImpl* storage = large_storage(*tensor.unsafeGetTensorImpl());
  return storage != nullptr ? std::optional(storage->device()) : std::nullopt;
}

bool is_large_in_ram(const at::Tensor& tensor) { return home_if_large(tensor) == c10::kCPU; }

template <typename Test>
bool any_tensor(Values values, const Test& test) {
  return std::ranges::any_of(values, [&](const c10::IValue& value) {
    if (value.isTensor()) return value.toTensor().defined() && test(value.toTensor());
    return value.isList() && any_tensor(value.toListRef(), test);
  });
}

// Offloading copies tensors, and adds to gradients, on a device where nothing trains.
bool computes(const OperatorTraits& traits) {
  const std::string& name = traits.info.name;
  return traits.multiplies || (traits.info.pure && !traits.data_arguments.empty() &&
                               name != "aten::_to_copy" && name != "aten::_pin_memory");
}

void note_training(const OperatorTraits& traits, Values arguments) {
  any_tensor(arguments, [&](const at::Tensor& tensor) {
    const std::optional<c10::Device> device = home_if_large(tensor);
    if (device && !trained_on.contains(*device) && computes(traits)) trained_on.insert(*device);
    return device.has_value();
  });
}

// The results of this thread's latest operators that are part of an autograd graph, in RAM.
// Autograd does not tell what it saves, but what it saves outlives the operator that used it.
class GraphResults {
 public:
  // Whether one is held by more than a Python variable and these arguments.
  bool any_saved(Values arguments) {
    std::erase_if(results_, [](const Result& result) { return result.storage.expired(); });
    return std::ranges::any_of(results_, [&](const Result& result) {
      const bool only_variable =
          result.tensor.use_count() == 1 && holders_of(result.storage) == 1 &&
          result.tensor._unsafe_get_target()->pyobj_slot()->load_pyobj() != nullptr;
      return !only_variable && !any_tensor(arguments, [&](const at::Tensor& tensor) {
        return raw_storage(tensor) == result.storage._unsafe_get_target();
      });
    });
  }

  void add_from(Values arguments) {
    any_tensor(arguments, [&](const at::Tensor& tensor) {
      if (!is_large_in_ram(tensor) || !tensor.requires_grad()) return false;
      const at::TensorBase& base = tensor.is_view() ? tensor._base() : tensor;
      if (base.is_leaf()) return false;
      if (results_.size() == kMost) results_.erase(results_.begin());
      results_.push_back({WeakTensor(base.getIntrusivePtr()), weak_storage(raw_storage(tensor))});
      return false;
    });
  }

  void clear() { results_.clear(); }

 private:
  using WeakTensor = c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>;
  struct Result {
    WeakTensor tensor;
    WeakStorage storage;
  };
  static constexpr std::size_t kMost = 8;

  std::vector<Result> results_;
};

thread_local GraphResults graph_results;

bool trains_in_ram(Values arguments) {
  // Down here, the results of torch.func, a compiled graph or a reentrant checkpoint have no graph.
  if (in_backward_pass() || in_functional_grad()) return any_tensor(arguments, is_large_in_ram);
  if (!c10::GradMode::is_enabled()) {
    return in_forward_pass() && any_tensor(arguments, is_large_in_ram) &&
           any_tensor(arguments, [](const at::Tensor& tensor) { return tensor.requires_grad(); });
  }
  if (graph_results.any_saved(arguments)) return true;
  graph_results.add_from(arguments);
  return false;
}

std::optional<c10::Device> accelerator_with_large_tensor(Values values) {
  std::optional<c10::Device> found;
  any_tensor(values, [&](const at::Tensor& tensor) {
    const std::optional<c10::Device> device = home_if_large(tensor);
    if (device && !device->is_cpu() && !reported_devices.contains(*device)) found = device;
    return found.has_value();
  });
  return found;
}

// The result's dtype is not known here, so each element counts as one byte.
bool asks_for_large_result(const OperatorTraits& traits, Values arguments) {
  if (const auto elements = elements_asked_for(traits, arguments)) {
    return *elements >= Engine::kSmallest;
  }
  return any_tensor(arguments, [](const at::Tensor& tensor) {
    const c10::TensorImpl& impl = *tensor.unsafeGetTensorImpl();
    return raw_storage(tensor) != nullptr && !impl.has_symbolic_sizes_strides() &&
           impl.numel() >= Engine::kSmallest;
  });
}

void report_first_use(std::optional<c10::Device> device) {
  if (!device || reported_devices.contains(*device) || Py_IsInitialized() == 0) return;
  graph_results.clear();
  // The callback is no part of the operator, and the program's modes are not to see what it does.
  const c10::InferenceMode ordinary(false);
  const c10::impl::ForceDispatchKeyGuard keys(c10::default_included_set, c10::default_excluded_set);
  const py::gil_scoped_acquire gil;
  if (!on_first_use) return;
  const py::object answer = py::reinterpret_borrow<py::object>(on_first_use)(device->str());
  if (answer.ptr() != Py_False) reported_devices.insert(*device);
}

void start_watching_usage(py::handle callback, bool cpu, bool at_any_tensor) {
  any_tensor_in_ram_counts = at_any_tensor;
  without_gil(EngineRegistry::install_hooks);
  std::exchange(on_first_use, callback.inc_ref()).dec_ref();
  reported_devices.take_names();
  watched_devices = cpu ? Watched::kAllDevices : Watched::kAccelerators;
}

void stop_watching_usage() {
  watched_devices = Watched::kNothing;
  std::exchange(on_first_use, py::handle()).dec_ref();
}

}  // namespace

bool watch_usage(const OperatorTraits& traits, c10::Stack& stack, c10::function_ref<void()> hook) {
  if (EngineWork::active()) return false;
  const Values arguments = torch::jit::last(stack, traits.argument_count);
  if (in_backward_pass()) note_training(traits, arguments);
  const Watched devices = watched_devices;
  // A budget cannot begin or end inside a kernel, which may hold its scratch's addresses.
  if (devices == Watched::kNothing || InWatchedOperator::active() || Call::any() ||
      at::in_parallel_region()) {
    return false;
  }
  const InWatchedOperator inside;
  hook_new_operators();
  report_first_use(accelerator_with_large_tensor(arguments));
  if (const auto device = accelerator_of_result(arguments)) {
    if (asks_for_large_result(traits, arguments)) report_first_use(device);
  } else if (devices == Watched::kAllDevices && !reported_devices.contains(c10::kCPU) &&
             (any_tensor_in_ram_counts ? asks_for_large_result(traits, arguments) ||
                                             any_tensor(arguments, is_large_in_ram)
                                       : trains_in_ram(arguments))) {
    report_first_use(c10::kCPU);
  }
  hook();
  // The size of some results, such as arange's, shows only now.
  report_first_use(accelerator_with_large_tensor(torch::jit::last(stack, traits.result_count)));
  return true;
}

void bind_usage(py::module_& module) {
  module.def("watch_usage", &start_watching_usage, py::arg("on_first_use"), py::arg("cpu"),
             py::arg("at_any_tensor") = false);
  module.def("stop_watching_usage", &stop_watching_usage);
  module.def("take_training_devices", [] { return trained_on.take_names(); });
}

}  // namespace ebbtide
