// The module ebbtide._engine; _engine.pyi describes it. It takes storages by the address of their
// StorageImpl, so that it needs nothing from libtorch_python.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "backends/cpu/pages/disk_link.h"
#include "cpu/allocator.h"
#include "cpu/ram_routes.h"
#include "cpu/storages.h"
#include "device/extension_calls.h"
#include "dispatch/operator_hook.h"
#include "dispatch/regions.h"
#include "dispatch/usage_watch.h"
#include "engine_registry.h"
#include "os/termination.h"
#include "python/address_bindings.h"
#include "python/hint_bindings.h"
#include "python/plan_bindings.h"
#include "python/pool_bindings.h"
#include "python/python_errors.h"
#include "python/record_bindings.h"
#include "python/session_bindings.h"
#include "python/stress_bindings.h"
#include "python/without_gil.h"

namespace ebbtide {
namespace {

namespace py = pybind11;

void call_before_termination(py::handle callback) {
  os::before_termination([callback = callback.inc_ref()] {
    if (Py_IsInitialized() == 0) return;
    const py::gil_scoped_acquire gil;
    try {
      py::reinterpret_borrow<py::object>(callback)();
    } catch (py::error_already_set& error) {
      error.discard_as_unraisable("ebbtide's handler of SIGTERM");
    }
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
  bind_sessions(module);
  bind_addresses(module);
  bind_ram_routes(module);
  bind_extension_calls(module);
  bind_planning(module);
  bind_records(module);
  bind_pool(module);
  bind_hints(module);
  bind_stress(module);
  bind_usage(module);
  module.def("set_error_types", [](py::handle budget_error, py::handle spill_error) {
    set_error_types(budget_error.ptr(), spill_error.ptr());
  });
  module.def("learn_slices",
             [](std::uintptr_t slice) { learn_slices(pointer_of(storage_at(slice))); });
  module.def("has_work", [] {
    return cpu_engine().has_work() || EngineRegistry::accelerators_have_work() ||
           watched_devices == Watched::kAllDevices;
  });
  module.def("hook_operator", &hook_new_operator, py::call_guard<py::gil_scoped_release>());
  module.def("unhook_removed_operators", &unhook_removed_operators,
             py::call_guard<py::gil_scoped_release>());
  module.def("enter_opaque", &enter_opaque);
  module.def("leave_opaque", &leave_opaque);
  module.def("before_termination", &call_before_termination);
  module.def("kernel_features", &kernel_features);
  module.def("probe_disk", [](const std::string& folder, Bytes size) {
    const DiskSpeed speed = without_gil([&] { return probe_disk(folder, size); });
    return std::tuple(speed.write, speed.read, speed.direct);
  });
}
