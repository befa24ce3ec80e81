#include "python/session_bindings.h"

#include <pybind11/stl.h>

#include "compat.h"
#include "cpu/allocator.h"
#include "device/device_addresses.h"
#include "python/activities.h"
#include "python/plan_bindings.h"
#include "python/record_bindings.h"
#include "python/stress_bindings.h"
#include "python/without_gil.h"
#include "session.h"

namespace ebbtide {
namespace {

namespace py = pybind11;
using namespace py::literals;

using Addresses = std::vector<std::uintptr_t>;

std::vector<c10::StorageImpl*> storages_at(const Addresses& addresses) {
  std::vector<c10::StorageImpl*> storages;
  std::ranges::transform(addresses, std::back_inserter(storages), &storage_at);
  return storages;
}

SessionOptions make_options(Bytes budget, Bytes most, std::optional<Bytes> own_cap, Bytes min_size,
                            Bytes host_budget, const std::string& spill_folder,
                            std::optional<Bytes> disk_cap, std::optional<Bytes> disk_room,
                            std::optional<double> disk_bandwidth, int threads, bool busy_cores,
                            bool recompute, bool plans_itself) {
  return {.budget = budget,
          .disk = {.folder = spill_folder,
                   .caps = {.space = disk_cap.value_or(kUnlimited),
                            .bandwidth = disk_bandwidth.value_or(DiskCaps().bandwidth)},
                   .comfortable = disk_room.value_or(kUnlimited),
                   .busy_cores = busy_cores},
          .threads = threads,
          .storage_cap = own_cap.value_or(kUnlimited),
          .recompute = recompute,
          .planning = !plans_itself   ? Planning::kByProgram
                      : plans_at_once ? Planning::kAtOnce
                                      : Planning::kInBackground,
          .only_its_own = own_cap.has_value(),
          .host_budget = host_budget,
          .observer = &observe_activity,
          .most = most,
          .min_size = min_size};
}

template <typename Function>
auto ask(Session& session, std::size_t device, Function function) {
  return without_gil([&] { return session.with_state(device, function); });
}

py::tuple stats_of(Session& session, std::size_t device) {
  const Stats stats = without_gil([&] { return session.stats(device); });
  const py::dict present(
      "resident_bytes"_a = stats.resident_bytes, "spilled_bytes"_a = stats.spilled_bytes,
      "host_bytes"_a = stats.host_bytes, "budget_bytes"_a = stats.budget_bytes,
      "overhead_bytes"_a = stats.overhead_bytes, "pageable_bytes"_a = stats.pageable_bytes,
      "unproved"_a =
          py::tuple(py::cast(std::vector(stats.unproved.begin(), stats.unproved.end()))));
  return py::make_tuple(as_fields(stats.total), as_fields(stats.last_step), present,
                        stats.prediction ? py::object(as_fields(*stats.prediction)) : py::none());
}

std::size_t add_device(Session& session, const std::string& name, const SessionOptions& options) {
  return without_gil([&] { return session.add(c10::Device(name), options); });
}

void enter_device(Session& session, std::size_t device, const Addresses& existing,
                  py::handle cap_switch) {
  without_gil([&] { session.enter(device, storages_at(existing), cap_switch.ptr()); });
}

void resize_budget(Session& session, std::size_t device, Bytes budget, Bytes most,
                   std::optional<Bytes> own_cap) {
  without_gil([&] { session.resize(device, {budget, most, own_cap.value_or(kUnlimited)}); });
}

bool is_replaying(Session& session, std::size_t device) {
  return ask(session, device, [](EngineSession& state) { return state.tracker().replaying(); });
}

py::object unplanned_step(Session& session, std::size_t device) {
  const auto step = ask(session, device, std::mem_fn(&EngineSession::unplanned_step));
  if (!step) return py::none();
  return py::make_tuple(step->first, as_fields(step->second));
}

void set_plan(Session& session, std::size_t device, Hash structure, py::handle source) {
  const Plan plan = plan_from(source);
  ask(session, device,
      [&](EngineSession& state) { state.tracker().plan_cache().set_plan(structure, plan); });
}

bool has_record(Session& session, std::size_t device) {
  return ask(session, device, std::mem_fn(&EngineSession::record)) != nullptr;
}

py::object last_record(Session& session, std::size_t device) {
  const auto last = ask(session, device, std::mem_fn(&EngineSession::record));
  return last ? py::object(as_fields(*last)) : py::none();
}

void keep(const Addresses& addresses) {
  static const auto* const info = new OperatorInfo{.name = "ebbtide.keep", .advice = "keep less"};
  std::vector<c10::StorageImpl*> storages = storages_at(addresses);
  const std::vector<Operand> in_ram = cpu_operands(storages);
  std::erase_if(storages, [](const c10::StorageImpl* storage) {
    return storage->device().is_cpu() || storage->device().is_meta();
  });
  disown(storages, "kept");
  if (in_ram.empty()) return;
  EngineRegistry::install_for_cpu();
  without_gil([&] {
    run_as_operation(*info, [&](Operation& operation) {
      cpu_engine().use(operation, in_ram);
      EngineRegistry::cpu().keep(in_ram);
    });
  });
}

void allocate_below(std::uintptr_t address, Bytes size, const SessionOptions& options) {
  c10::StorageImpl* storage = storage_at(address);
  size = std::max(size, Engine::kSmallest);
  without_gil([&] {
    if (!storage->device().is_cpu()) return place_below(storage, size, options);
    EngineRegistry::install_for_cpu();
    storage->set_data_ptr_noswap(
        as_managed(EngineRegistry::cpu().allocate_below(size, options.disk.folder), size));
    storage->set_nbytes(size);
    cpu_engine().claim(cpu_operands({&storage, 1}));
  });
}

}  // namespace

void bind_sessions(py::module_& module) {
  py::class_<SessionOptions>(module, "Options")
      .def(py::init(&make_options), py::kw_only(), "budget"_a, "most"_a, "own_cap"_a, "min_size"_a,
           "host_budget"_a, "spill_folder"_a, "disk_cap"_a, "disk_room"_a, "disk_bandwidth"_a,
           "threads"_a, "busy_cores"_a, "recompute"_a, "plans_itself"_a);
  py::class_<Session>(module, "Session")
      .def(py::init())
      .def("add", &add_device)
      .def("enter", &enter_device)
      .def("resize", &resize_budget)
      .def("end_step", [](Session& session) { without_gil([&] { session.end_step(); }); })
      .def("leave", [](Session& session) { without_gil([&] { session.leave(); }); })
      .def("close", [](Session& session, std::size_t device,
                       Bytes room) { without_gil([&] { session.close(device, room); }); })
      .def("stats", &stats_of)
      .def("replaying", &is_replaying)
      .def("unplanned_step", &unplanned_step)
      .def("set_plan", &set_plan)
      .def("has_record", &has_record)
      .def("last_record", &last_record);

  module.def("abandon_transfers", [] {
    without_gil([] { cpu_engine().with_lock([] { cpu_engine().storages().interrupt_all(); }); });
  });
  module.def("take_disk_failure", [] {
    return py::bytes(without_gil([] { return EngineRegistry::cpu().take_disk_failure(); }));
  });
  module.def("bytes_away", [](int index) {
    Accelerator* accelerator = EngineRegistry::at_index(index);
    if (accelerator == nullptr) return Bytes{0};
    Engine& engine = accelerator->engine();
    return without_gil([&] { return engine.with_lock([&] { return engine.bytes_away(); }); });
  });
  module.def("keep", &keep);
  module.def("allocate_below", &allocate_below);
  module.def("take_over", [](std::uintptr_t address) {
    without_gil([&] { manage(storage_at(address), false, {}); });
  });
  module.def("manages_device", &EngineRegistry::accelerators_have_work);
  module.attr("sees_capture") = compat::kSeesCapture<>;
}

}  // namespace ebbtide
