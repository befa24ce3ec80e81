// The module ebbtide._engine; _engine.pyi describes it. It takes storages by the address of their
// StorageImpl, so that it needs nothing from libtorch_python.
#include <c10/util/ScopeExit.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "call.h"
#include "compat.h"
#include "engine.h"
#include "operator_replay.h"
#include "plan_bindings.h"
#include "pool_bindings.h"
#include "python_errors.h"
#include "regions.h"
#include "storages.h"

namespace ebbtide {
namespace {

namespace py = pybind11;
using namespace py::literals;

using SessionPtr = std::shared_ptr<Session>;
using Addresses = std::vector<std::uintptr_t>;

// The runtime may wait for a disk, or for an operator that needs the GIL.
template <typename Function>
auto without_gil(Function function) {
  try {
    const auto tidy = c10::make_scope_exit(&free_foreign_inputs);
    const py::gil_scoped_release release;
    return function();
  } catch (...) {
    rethrow_for_python();
  }
}

std::vector<Operand> operands_at(const Addresses& addresses) {
  std::vector<Operand> operands;
  for (const std::uintptr_t address : addresses) {
    auto* storage = reinterpret_cast<c10::StorageImpl*>(address);  // NOLINT(*-int-to-ptr)
    if (const auto operand = as_operand(storage, false)) operands.push_back(*operand);
  }
  return operands;
}

void keep(const Addresses& storages) {
  static const auto* const info = new OperatorInfo{.name = "ebbtide.keep", .advice = "keep less"};
  install();
  const std::vector<Operand> operands = operands_at(storages);
  without_gil([&] {
    run_as_operation(*info, [&](Operation& operation) {
      runtime().use(operation, operands);
      runtime().keep(operands);
    });
  });
}

py::dict as_dict(const Counters& counters) {
  return py::dict(
      "steps"_a = counters.steps, "peak_bytes"_a = counters.peak_bytes,
      "swapped_out_bytes"_a = counters.swapped_out_bytes,
      "swapped_in_bytes"_a = counters.swapped_in_bytes, "written_bytes"_a = counters.written_bytes,
      "dropped_bytes"_a = counters.dropped_bytes, "recomputed_bytes"_a = counters.recomputed_bytes,
      "replay_seconds"_a = counters.replay_seconds, "stall_seconds"_a = counters.stall_seconds,
      "demand_loads"_a = counters.demand_loads, "rescues"_a = counters.rescues,
      "plans_built"_a = counters.plans_built, "unmanaged_bytes"_a = counters.unmanaged_bytes);
}

SessionPtr open_session(Bytes budget, const std::string& spill_folder,
                        std::optional<Bytes> disk_cap, std::optional<Bytes> disk_room,
                        std::optional<double> disk_bandwidth, int threads, bool busy_cores,
                        bool recompute, bool plans_itself) {
  const SessionOptions options{
      .budget = budget,
      .disk = {.folder = spill_folder,
               .caps = {.space = disk_cap.value_or(kUnlimited),
                        .bandwidth = disk_bandwidth.value_or(DiskCaps().bandwidth)},
               .comfortable = disk_room.value_or(kUnlimited),
               .busy_cores = busy_cores},
      .threads = threads,
      .recompute = recompute && compat::kHasMaterializer<>,
      .plans_itself = plans_itself};
  install();
  return without_gil([&] { return runtime().open(options); });
}

py::object unplanned_step(Session& session) {
  const auto step = without_gil([&] { return runtime().unplanned_step(session); });
  if (!step) return py::none();
  return py::make_tuple(step->first.structure(), as_fields(step->first), as_fields(step->second));
}

void set_plan(Session& session, Hash structure, py::handle source) {
  Plan plan = plan_from(source);
  without_gil([&] { runtime().set_plan(session, structure, std::move(plan)); });
}

void bind_session(py::module_& module) {
  py::class_<Session, SessionPtr>(module, "Session")
      .def(py::init(&open_session), py::kw_only(), "budget"_a, "spill_folder"_a, "disk_cap"_a,
           "disk_room"_a, "disk_bandwidth"_a, "threads"_a, "busy_cores"_a, "recompute"_a,
           "plans_itself"_a)
      .def("enter",
           [](const SessionPtr& session, const Addresses& existing) {
             const std::vector<Operand> operands = operands_at(existing);
             without_gil([&] { runtime().enter(session, operands); });
             enter_block();
           })
      .def("leave",
           [](Session& session) {
             leave_block();
             without_gil([&] { runtime().leave(session); });
           })
      .def(
          "end_step",
          [](Session& session) { return without_gil([&] { return runtime().end_step(session); }); })
      .def("close", [](Session& session,
                       Bytes room) { without_gil([&] { runtime().close(session, room); }); })
      .def("unplanned_step", &unplanned_step)
      .def("set_plan", &set_plan)
      .def("replaying",
           [](Session& session) {
             return without_gil([&] { return runtime().replaying(session); });
           })
      .def("stats", [](Session& session) {
        const Stats stats = without_gil([&] { return runtime().stats(session); });
        return py::make_tuple(
            as_dict(stats.total), as_dict(stats.last_step), stats.resident_bytes,
            stats.spilled_bytes,
            stats.prediction ? py::object(as_fields(*stats.prediction)) : py::none());
      });
}

std::map<std::string, bool> kernel_features() {
  const os::Features& found = os::features();
  return {{"dontunmap", found.dontunmap},
          {"populate", found.populate},
          {"huge_pages", found.huge_pages}};
}

}  // namespace
}  // namespace ebbtide

PYBIND11_MODULE(_engine, module) {
  using namespace ebbtide;
  bind_session(module);
  bind_planning(module);
  bind_pool(module);
  module.def("set_error_types", [](py::handle budget_error, py::handle spill_error) {
    set_error_types(budget_error.ptr(), spill_error.ptr());
  });
  module.def("keep", &keep);
  module.def("enter_opaque", &enter_opaque);
  module.def("leave_opaque", &leave_opaque);
  module.def("kernel_features", &kernel_features);
  module.def("probe_disk", [](const std::string& folder, Bytes size) {
    const DiskSpeed speed = without_gil([&] { return probe_disk(folder, size); });
    return std::tuple(speed.write, speed.read, speed.direct);
  });
}
