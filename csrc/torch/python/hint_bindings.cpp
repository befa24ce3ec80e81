#include "python/hint_bindings.h"

#include <ATen/SequenceNumber.h>
#include <pybind11/stl.h>

#include "cpu/storages.h"
#include "device/device_storages.h"
#include "dispatch/regions.h"
#include "engine_registry.h"
#include "python/plan_bindings.h"
#include "python/pool_bindings.h"
#include "python/without_gil.h"

namespace ebbtide {
namespace {

namespace py = pybind11;
using namespace py::literals;

c10::StorageImpl* large_storage_at(std::uintptr_t tensor_address) {
  return large_storage(
      *reinterpret_cast<c10::TensorImpl*>(tensor_address));  // NOLINT(*-int-to-ptr)
}

// Returns whether any accelerator is on standby.
bool rest_if_all_idle() {
  bool any = false;
  bool idle = true;
  EngineRegistry::for_each_accelerator([&](Accelerator& each) {
    const std::optional<bool> state = each.backend.idle_on_standby();
    any = any || state.has_value();
    idle = idle && state.value_or(true);
  });
  if (idle) EngineRegistry::for_each_accelerator([](Accelerator& each) { each.backend.rest(); });
  return any;
}

template <typename Function>
void for_all_hints(Function function) {
  without_gil([&] {
    EngineRegistry::for_each_engine([&](Engine& engine) { engine.with_hints(function); });
  });
}

NodeNumber newest_node() { return std::max<NodeNumber>(at::sequence_number::peek(), 1) - 1; }

// Some hints, which last as long as this does, and the tensor that they hold, if any. It dies with
// autograd's saved tensor, on any thread, and so runs no Python code of its own.
class Hold {
 public:
  explicit Hold(py::object tensor) : tensor_(std::move(tensor)) {}
  Hold(const Hold&) = delete;
  Hold& operator=(const Hold&) = delete;

  // The tensor goes first, so that a storage which dies with it is not brought back. In a backward
  // pass, or if it held none, those that live on may be about to die too.
  ~Hold() {
    const bool at_once = !take().is_none() && !current_node();
    if (hints_.empty()) return;
    PyThreadState* const state = PyEval_SaveThread();
    for (const auto& [device, hint] : hints_) {
      Engine* engine = EngineRegistry::engine_of(device);
      if (engine == nullptr) continue;
      const auto remove = [&, id = hint](ManualSwapper& hints) { hints.remove(id); };
      at_once ? engine->with_hints(remove) : engine->with_lock([&] { remove(engine->hints()); });
    }
    PyEval_RestoreThread(state);
  }

  const py::object& tensor() const { return tensor_; }
  py::object take() { return std::exchange(tensor_, py::none()); }

  // Returns false if the tensor's device has no session to carry the hint out.
  bool give(std::uintptr_t tensor, SwapHint hint) {
    c10::StorageImpl* storage = large_storage_at(tensor);
    if (storage == nullptr) return true;
    const c10::Device device = storage->device();
    Engine* engine = EngineRegistry::engine_of(device);
    if (engine == nullptr || !engine->has_session()) return false;
    hint.node = newest_node();
    hint.holds = !tensor_.is_none();
    if (device.is_cpu()) hint.route.pool.reset();
    const HintId id = without_gil([&] {
      const std::optional<Operand> operand =
          device.is_cpu() ? as_operand(storage, false) : manage(storage, false, {.hinted = true});
      return operand ? engine->add_hint(*operand, hint) : HintId::kNone;
    });
    if (id != HintId::kNone && !hint.lapses) hints_.emplace_back(device, id);
    return true;
  }

  bool unchanged() const {
    return !hints_.empty() && without_gil([&] {
      return std::ranges::all_of(hints_, [](const auto& hint) {
        Engine* engine = EngineRegistry::engine_of(hint.first);
        return engine != nullptr &&
               engine->with_lock([&] { return engine->hints().unchanged(hint.second); });
      });
    });
  }

  // Compiled code and foreign kernels read it with no operator, which would start the loads.
  void reach() const {
    if (hints_.empty()) return;
    const c10::Device device = hints_.front().first;
    if (Engine* engine = EngineRegistry::engine_of(device)) {
      without_gil([&] { engine->reach(device.is_cpu() ? current_context() : device_context()); });
    }
  }

 private:
  py::object tensor_;
  c10::SmallVector<std::pair<c10::Device, HintId>, 1> hints_;
};

SwapHint make_hint(const std::optional<std::string>& policy, std::uint64_t region,
                   std::uint64_t group, bool for_replay, bool even_if_shared, bool lapses,
                   bool packed, py::handle pool) {
  return {.policy = policy_from(policy),
          .region = RegionId{region},
          .group = GroupId{group},
          .for_replay = for_replay,
          .even_if_shared = even_if_shared,
          .lapses = lapses,
          .route = {.pool = blocks_of(pool), .packed = packed}};
}

void stand_by(const std::string& device_name, const SessionOptions& options) {
  without_gil([&] {
    const c10::Device device(device_name);
    if (device.is_cpu()) {
      EngineRegistry::install_for_cpu();
      return EngineRegistry::cpu().stand_by(options);
    }
    Accelerator& accelerator = EngineRegistry::open(device);
    accelerator.backend.stand_by(options, EngineRegistry::standby_store(accelerator, options));
  });
}

bool grant(std::uintptr_t tensor) {
  c10::StorageImpl* storage = large_storage_at(tensor);
  Engine* engine = storage != nullptr ? EngineRegistry::engine_of(storage->device()) : nullptr;
  return engine != nullptr && without_gil([&] { return engine->grant(bytes_of(*storage).size); });
}

}  // namespace

void bind_hints(py::module_& module) {
  py::class_<SwapHint>(module, "SwapHint")
      .def(py::init(&make_hint), py::kw_only(), "policy"_a, "region"_a, "group"_a, "for_replay"_a,
           "even_if_shared"_a, "lapses"_a, "packed"_a, "pool"_a);
  py::class_<Hold>(module, "Hold")
      .def(py::init<py::object>())
      .def_property_readonly("tensor", &Hold::tensor)
      .def("take", &Hold::take)
      .def("give", &Hold::give)
      .def("unchanged", &Hold::unchanged)
      .def("reach", &Hold::reach);
  using Command = ManualSwapper::Command;
  py::enum_<Command>(module, "Command")
      .value("launch_offload", Command::kLaunchOffload)
      .value("wait_offload", Command::kWaitOffload)
      .value("launch_load", Command::kLaunchLoad)
      .value("wait_load", Command::kWaitLoad)
      .value("abort_group", Command::kAbort);
  module.def("command", [](std::uint64_t group, Command command) {
    for_all_hints([&](ManualSwapper& hints) { hints.command(GroupId{group}, command); });
  });
  module.def("end_region", [](std::uint64_t region, NodeNumber first) {
    for_all_hints(
        [&](ManualSwapper& hints) { hints.end_region(RegionId{region}, first, newest_node()); });
  });
  module.def("call_from_here", [](NodeNumber first, NodeNumber last) {
    for_all_hints([&](ManualSwapper& hints) { hints.call_at(first, last, newest_node()); });
  });
  module.def("report_failed_swaps", [] {
    without_gil([] {
      EngineRegistry::for_each_engine([](Engine& engine) {
        const auto failure = engine.with_lock([&] { return engine.hints().take_failure(); });
        if (failure) std::rethrow_exception(failure);
      });
    });
  });
  module.def("stand_by", &stand_by);
  module.def("grant", &grant);
  module.def("rest", [] { return without_gil(rest_if_all_idle); });
}

}  // namespace ebbtide
