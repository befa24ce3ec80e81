#include "python/session_bindings.h"

#include <pybind11/stl.h>

#include "compat.h"
#include "cpu/allocator.h"
#include "cpu/storages.h"
#include "device/allocator_cap.h"
#include "device/device_addresses.h"
#include "device/device_storages.h"
#include "dispatch/call.h"
#include "dispatch/regions.h"
#include "engine_registry.h"
#include "python/activities.h"
#include "python/plan_bindings.h"
#include "python/record_bindings.h"
#include "python/without_gil.h"

namespace ebbtide {
namespace {

namespace py = pybind11;
using namespace py::literals;

using Addresses = std::vector<std::uintptr_t>;

std::vector<Operand> cpu_operands(const Addresses& addresses) {
  std::vector<Operand> operands;
  for (const std::uintptr_t address : addresses) {
    if (const auto operand = as_operand(storage_at(address), false)) operands.push_back(*operand);
  }
  return operands;
}

SessionOptions make_options(Bytes budget, std::optional<Bytes> own_cap, Bytes host_budget,
                            const std::string& spill_folder, std::optional<Bytes> disk_cap,
                            std::optional<Bytes> disk_room, std::optional<double> disk_bandwidth,
                            int threads, bool busy_cores, bool recompute, bool plans_itself) {
  return {.budget = budget,
          .disk = {.folder = spill_folder,
                   .caps = {.space = disk_cap.value_or(kUnlimited),
                            .bandwidth = disk_bandwidth.value_or(DiskCaps().bandwidth)},
                   .comfortable = disk_room.value_or(kUnlimited),
                   .busy_cores = busy_cores},
          .threads = threads,
          .storage_cap = own_cap.value_or(kUnlimited),
          .recompute = recompute && compat::kHasMaterializer<>,
          .plans_itself = plans_itself,
          .only_its_own = own_cap.has_value(),
          .host_budget = host_budget,
          .observer = &observe_activity};
}

// A session, with the runtime that it belongs to.
class BoundSession {
 public:
  BoundSession(const std::string& device_name, const SessionOptions& options) {
    without_gil([&] {
      if (const c10::Device device(device_name); device.is_cpu()) {
        install();
        runtime_ = &runtime();
        session_ = runtime().open(options);
      } else {
        accelerator_ = &Accelerator::open(device);
        runtime_ = &accelerator_->runtime;
        session_ = accelerator_->runtime.open(options);
      }
    });
  }

  void enter(const Addresses& existing, py::handle cap_switch) {
    if (accelerator_ != nullptr) set_cap_switch(cap_switch.ptr());
    const std::vector<Operand> operands =
        accelerator_ != nullptr ? std::vector<Operand>() : cpu_operands(existing);
    without_gil([&] {
      if (accelerator_ != nullptr) take_over(existing);
      runtime_->enter(session_, operands);
    });
    set_entered(true);
    enter_block();
  }

  void leave() {
    leave_block();
    set_entered(false);
    act([&] { runtime_->leave(*session_); });
  }

  std::pair<Bytes, Bytes> end_step() {
    if (accelerator_ == nullptr) return {act([&] { return runtime_->end_step(*session_); }), 0};
    return act([&] {
      const Bytes peak = runtime_->end_step(*session_);
      return std::pair(peak, runtime_->stats(*session_).pageable_bytes);
    });
  }

  void close(Bytes room) {
    if (accelerator_ != nullptr && !accelerator_->entered) set_cap_switch(Py_None);
    act([&] { runtime_->close(*session_, room); });
  }

  void abandon_transfers() {
    if (accelerator_ == nullptr) without_gil([&] { runtime_->abandon_transfers(); });
  }

  py::bytes take_disk_failure() {
    if (accelerator_ != nullptr) return {};
    return without_gil([&] { return runtime().take_disk_failure(); });
  }

  bool replaying() {
    return without_gil([&] { return runtime_->replaying(*session_); });
  }

  py::object unplanned_step() {
    const auto step = without_gil([&] { return runtime_->unplanned_step(*session_); });
    if (!step) return py::none();
    return py::make_tuple(step->first.structure(), as_fields(step->first), as_fields(step->second));
  }

  bool has_record() { return record() != nullptr; }
  py::object last_record() {
    const auto last = record();
    return last ? py::object(as_fields(*last)) : py::none();
  }

  void set_plan(Hash structure, py::handle source) {
    Plan plan = plan_from(source);
    without_gil([&] { runtime_->set_plan(*session_, structure, std::move(plan)); });
  }

  py::tuple stats() {
    const Stats stats = without_gil([&] { return runtime_->stats(*session_); });
    const py::dict present(
        "resident_bytes"_a = stats.resident_bytes, "spilled_bytes"_a = stats.spilled_bytes,
        "host_bytes"_a = stats.host_bytes, "pageable_bytes"_a = stats.pageable_bytes);
    return py::make_tuple(as_fields(stats.total), as_fields(stats.last_step), present,
                          stats.prediction ? py::object(as_fields(*stats.prediction)) : py::none());
  }

 private:
  std::shared_ptr<const StepRecord> record() {
    return without_gil([&] { return runtime_->last_record(*session_); });
  }

  template <typename Function>
  std::invoke_result_t<Function> act(Function function) {
    return without_gil([&] {
      take_back_addresses_of_the_step();
      return function();
    });
  }

  void set_entered(bool entered) {
    if (accelerator_ == nullptr) return;
    accelerator_->entered = entered;
    switch_cap(entered);
  }

  void take_over(const Addresses& existing) {
    const Budget& budget = session_->budget();
    accelerator_->largest_list =
        std::min(std::min(budget.total(), budget.storage_cap()) / 16, Accelerator::kLargestList);
    take_back_addresses_of_the_step();
    accelerator_->runtime.attend(session_);
    for (const std::uintptr_t address : existing) manage(storage_at(address), false, {});
  }

  Accelerator* accelerator_ = nullptr;
  Runtime* runtime_ = nullptr;
  std::shared_ptr<EngineSession> session_;
};

void keep(const Addresses& addresses) {
  static const auto* const info = new OperatorInfo{.name = "ebbtide.keep", .advice = "keep less"};
  std::vector<c10::StorageImpl*> on_devices;
  for (const std::uintptr_t address : addresses) {
    const c10::Device device = storage_at(address)->device();
    if (!device.is_cpu() && !device.is_meta()) on_devices.push_back(storage_at(address));
  }
  disown(on_devices, "kept");
  const std::vector<Operand> operands = cpu_operands(addresses);
  if (operands.empty()) return;
  install();
  without_gil([&] {
    run_as_operation(*info, [&](Operation& operation) {
      runtime().use(operation, operands);
      runtime().keep(operands);
    });
  });
}

void allocate_below(std::uintptr_t address, Bytes size, const SessionOptions& options) {
  c10::StorageImpl* storage = storage_at(address);
  size = std::max(size, Runtime::kSmallest);
  without_gil([&] {
    if (!storage->device().is_cpu()) return place_below(storage, size, options);
    install();
    storage->set_data_ptr_noswap(
        as_managed(runtime().allocate_below(size, options.disk.folder), size));
    storage->set_nbytes(size);
    runtime().claim(cpu_operands({address}));
  });
}

}  // namespace

void bind_sessions(py::module_& module) {
  py::class_<SessionOptions>(module, "Options")
      .def(py::init(&make_options), py::kw_only(), "budget"_a, "own_cap"_a, "host_budget"_a,
           "spill_folder"_a, "disk_cap"_a, "disk_room"_a, "disk_bandwidth"_a, "threads"_a,
           "busy_cores"_a, "recompute"_a, "plans_itself"_a);
  py::class_<BoundSession>(module, "Session")
      .def(py::init<const std::string&, const SessionOptions&>())
      .def("enter", &BoundSession::enter)
      .def("leave", &BoundSession::leave)
      .def("end_step", &BoundSession::end_step)
      .def("abandon_transfers", &BoundSession::abandon_transfers)
      .def("take_disk_failure", &BoundSession::take_disk_failure)
      .def("close", &BoundSession::close)
      .def("unplanned_step", &BoundSession::unplanned_step)
      .def("has_record", &BoundSession::has_record)
      .def("last_record", &BoundSession::last_record)
      .def("set_plan", &BoundSession::set_plan)
      .def("replaying", &BoundSession::replaying)
      .def("stats", &BoundSession::stats);
  module.def("keep", &keep);
  module.def("allocate_below", &allocate_below);
  module.def("take_over", [](std::uintptr_t address) {
    without_gil([&] { manage(storage_at(address), false, {}); });
  });
  module.def("manages_device", [] { return Accelerator::has_work(); });
  module.attr("watches_addresses") = compat::kHasMaterializer<>;
  module.attr("sees_capture") = compat::kSeesCapture<>;
}

}  // namespace ebbtide
