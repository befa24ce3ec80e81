#include "python/plan_bindings.h"

#include <pybind11/stl.h>

#include <unordered_map>

#include "base/errors.h"
#include "plan/check.h"
#include "plan/forecaster.h"

namespace ebbtide {
namespace {

namespace py = pybind11;
using namespace py::literals;

// Making the name anew for each of a long trace's fields would take most of the time.
py::handle interned(const char* literal) {
  static auto* const names = new std::unordered_map<const char*, py::handle>;
  py::handle& name = (*names)[literal];
  if (!name) name = PyUnicode_InternFromString(literal);
  if (!name) throw py::error_already_set();
  return name;
}

template <typename Value>
Value field(py::handle object, const char* name) {
  const auto owner = [&] {
    return py::type::handle_of(object).attr("__name__").cast<std::string>();
  };
  const py::object value = py::getattr(object, interned(name), py::handle());
  if (!value) throw PlanError("a " + owner() + " has no `" + name + "`");
  try {
    return value.cast<Value>();
  } catch (const py::cast_error&) {
    throw PlanError(owner() + "." + name + " has the wrong type, or is out of range");
  }
}

template <typename Value>
Value field_or(py::handle object, const char* name, Value if_none) {
  return field<std::optional<Value>>(object, name).value_or(if_none);
}

// For a field that an object may lack, as well as leave None.
template <typename Value>
Value optional_field(py::handle object, const char* name, Value otherwise) {
  return py::hasattr(object, name) ? field_or(object, name, otherwise) : otherwise;
}

template <typename Value>
std::optional<Value> unless(Value none, Value value) {
  return value == none ? std::nullopt : std::optional(value);
}

// For each policy.
constexpr std::array<const char*, 4> kPolicies = {nullptr, "PREFER_SAVE", "MUST_SWAP", "MUST_SAVE"};

using Objects = std::vector<py::object>;

Trace trace_from(py::handle source) {
  Trace trace;
  for (const py::object& storage : field<Objects>(source, "storages")) {
    trace.slots.push_back(
        {.storage = {.size = field<Bytes>(storage, "size")},
         .born = field_or(storage, "born", kBeforeStep),
         .end = field_or(storage, "freed", kAfterStep),
         .plannable = field<bool>(storage, "movable"),
         .droppable = field<bool>(storage, "droppable"),
         .policy = policy_from(py::hasattr(storage, interned("policy"))
                                   ? field<std::optional<std::string>>(storage, "policy")
                                   : std::nullopt)});
  }
  for (const py::object& source_op : field<Objects>(source, "operators")) {
    Op& op = trace.ops.emplace_back();
    const auto add_uses = [&](const char* name, bool writes) {
      for (const SlotIndex slot : field<std::vector<SlotIndex>>(source_op, name)) {
        op.uses.push_back({slot, writes});
      }
    };
    add_uses("reads", false);
    add_uses("writes", true);
    op.arguments = static_cast<int>(op.uses.size());
    for (const SlotIndex slot : optional_field(source_op, "overwrites", std::vector<SlotIndex>())) {
      for (Use& use : op.uses) use.overwrites = use.overwrites || (use.writes && use.slot == slot);
    }
    add_uses("creates", true);
    op.seconds = field<Seconds>(source_op, "seconds");
    op.scratch = field<Bytes>(source_op, "scratch_bytes");
    op.fixed = field<Bytes>(source_op, "fixed_bytes");
    op.replay_seconds = field<std::optional<Seconds>>(source_op, "replay_seconds");
    // Operators of one name are deferred together.
    if (optional_field(source_op, "row_wise", false)) {
      op.row_key = std::hash<std::string>()(field<std::string>(source_op, "name")) | 1U;
    }
    op.in_blocks = optional_field(source_op, "in_blocks", false);
  }
  check_trace(trace);
  return trace;
}

Machine machine_from(py::handle source) {
  const Machine usual;
  return {.write_speed = field<double>(source, "write_speed"),
          .read_speed = field<double>(source, "read_speed"),
          .latency = field<Seconds>(source, "latency"),
          .bandwidth = field_or(source, "bandwidth", usual.bandwidth),
          .cost_per_transfer = field<Seconds>(source, "cost_per_transfer"),
          .cost_per_byte = field<Seconds>(source, "cost_per_byte"),
          .cost_per_drop = field<Seconds>(source, "cost_per_drop"),
          .disk_write_speed = optional_field(source, "far_write_speed", usual.disk_write_speed),
          .disk_read_speed = optional_field(source, "far_read_speed", usual.disk_read_speed),
          .disk_bandwidth = optional_field(source, "far_bandwidth", usual.disk_bandwidth),
          .margin = optional_field(source, "margin", usual.margin),
          .trust = optional_field(source, "trust", usual.trust)};
}

Limits limits_from(py::handle source) {
  const Limits limits{
      .memory = field<Bytes>(source, "memory_bytes"),
      .disk = std::min(field_or(source, "disk_bytes", kUnlimited), kUnlimited),
      .host = std::min(optional_field(source, "host_bytes", kUnlimited), kUnlimited),
      .recompute = field<bool>(source, "recompute"),
      .machine = machine_from(source)};
  check_limits(limits);
  return limits;
}

py::tuple as_fields(const Plan& plan) {
  py::list swaps;
  py::list drops;
  for (const Swap& swap : plan.swaps) {
    swaps.append(py::dict("storage"_a = swap.slot, "out_at"_a = swap.out_at,
                          "in_at"_a = unless(kAfterStep, swap.in_at), "far"_a = swap.to_disk));
  }
  for (const Drop& drop : plan.drops) {
    drops.append(py::dict("storage"_a = drop.slot, "at"_a = drop.at));
  }
  return py::make_tuple(swaps, drops);
}

}  // namespace

py::tuple as_fields(const Trace& trace) {
  py::list operators;
  py::list storages;
  for (const Op& op : trace.ops) {
    py::list reads;
    py::list writes;
    py::list creates;
    py::list overwrites;
    for (int i = 0; i < std::ssize(op.uses); ++i) {
      (i >= op.arguments ? creates : op.uses[i].writes ? writes : reads).append(op.uses[i].slot);
      if (op.uses[i].overwrites) overwrites.append(op.uses[i].slot);
    }
    operators.append(py::dict("name"_a = op.name, "seconds"_a = op.seconds,
                              "reads"_a = py::tuple(reads), "writes"_a = py::tuple(writes),
                              "creates"_a = py::tuple(creates), "scratch_bytes"_a = op.scratch,
                              "fixed_bytes"_a = op.fixed, "replay_seconds"_a = op.replay_seconds,
                              "row_wise"_a = op.row_key != 0, "in_blocks"_a = op.in_blocks,
                              "overwrites"_a = py::tuple(overwrites)));
  }
  for (const Slot& slot : trace.slots) {
    storages.append(py::dict("size"_a = slot.size(), "born"_a = unless(kBeforeStep, slot.born),
                             "freed"_a = unless(kAfterStep, slot.end), "movable"_a = slot.plannable,
                             "droppable"_a = slot.droppable,
                             "policy"_a = kPolicies[static_cast<int>(slot.policy)]));
  }
  return py::make_tuple(operators, storages);
}

SavePolicy policy_from(const std::optional<std::string>& policy) {
  if (!policy) return SavePolicy::kNone;
  const auto* found = std::find(kPolicies.begin() + 1, kPolicies.end(), *policy);
  if (found == kPolicies.end()) {
    throw PlanError("a storage's policy must be MUST_SAVE, PREFER_SAVE, MUST_SWAP or nothing");
  }
  return static_cast<SavePolicy>(found - kPolicies.begin());
}

py::dict as_fields(const Limits& limits) {
  const Machine& machine = limits.machine;
  return py::dict(
      "memory_bytes"_a = limits.memory, "disk_bytes"_a = unless(kUnlimited, limits.disk),
      "recompute"_a = limits.recompute, "write_speed"_a = machine.write_speed,
      "read_speed"_a = machine.read_speed,
      "bandwidth"_a = unless(Machine().bandwidth, machine.bandwidth), "latency"_a = machine.latency,
      "cost_per_transfer"_a = machine.cost_per_transfer, "cost_per_byte"_a = machine.cost_per_byte,
      "cost_per_drop"_a = machine.cost_per_drop, "host_bytes"_a = unless(kUnlimited, limits.host),
      "far_write_speed"_a = machine.disk_write_speed, "far_read_speed"_a = machine.disk_read_speed,
      "far_bandwidth"_a = unless(Machine().disk_bandwidth, machine.disk_bandwidth),
      "margin"_a = machine.margin, "trust"_a = machine.trust);
}

py::dict as_fields(const Prediction& prediction) {
  return py::dict(
      "peak_bytes"_a = prediction.peak, "seconds"_a = prediction.seconds,
      "roomy_seconds"_a = prediction.roomy(), "stall_seconds"_a = prediction.stall,
      "replay_seconds"_a = prediction.replay, "swapped_out_bytes"_a = prediction.swapped_out,
      "swapped_in_bytes"_a = prediction.swapped_in, "recomputed_bytes"_a = prediction.recomputed,
      "far_written_bytes"_a = prediction.disk_written, "far_read_bytes"_a = prediction.disk_read,
      "sliced_bytes"_a = prediction.sliced);
}

Plan plan_from(py::handle source) {
  Plan plan;
  for (const py::object& swap : field<Objects>(source, "swaps")) {
    plan.swaps.push_back({.slot = field<SlotIndex>(swap, "storage"),
                          .out_at = field<OpIndex>(swap, "out_at"),
                          .in_at = field_or(swap, "in_at", kAfterStep),
                          .to_disk = optional_field(swap, "far", false)});
  }
  for (const py::object& drop : field<Objects>(source, "drops")) {
    plan.drops.push_back({field<SlotIndex>(drop, "storage"), field<OpIndex>(drop, "at")});
  }
  return plan;
}

namespace {

std::unique_ptr<Forecaster> make_forecaster(py::handle trace, bool on_cpu, Bytes budget,
                                            Bytes limit, Bytes headroom, Bytes released_code,
                                            bool sketch) {
  for (const Bytes size : {budget, limit, headroom, released_code}) {
    if (size < -kUnlimited / 8 || size > kUnlimited / 8) throw PlanError("a size is out of range");
  }
  const Forecaster::Run run{.kind = on_cpu ? BudgetModel::Kind::kRam : BudgetModel::Kind::kDevice,
                            .budget = budget,
                            .limit = limit,
                            .headroom = headroom,
                            .released_code = released_code};
  return std::make_unique<Forecaster>(trace_from(trace), run,
                                      sketch ? Effort::kSketch : Effort::kFull);
}

Bytes smallest_budget(const Forecaster& forecaster, py::handle source) {
  const Limits limits = limits_from(source);
  const py::gil_scoped_release release;
  return forecaster.smallest_budget(limits);
}

py::dict predict(const Forecaster& forecaster, Bytes budget, py::handle source) {
  const Limits limits = limits_from(source);
  return as_fields([&] {
    const py::gil_scoped_release release;
    return forecaster.predict(std::min(budget, kUnlimited), limits);
  }());
}

}  // namespace

void bind_planning(py::module_& module) {
  // Python adds what was invalid, and the next step.
  py::register_exception<PlanError>(module, "Invalid");
  py::class_<Forecaster>(module, "Forecaster")
      .def(py::init(&make_forecaster), "trace"_a, py::kw_only(), "on_cpu"_a, "budget"_a, "limit"_a,
           "headroom"_a, "released_code"_a, "sketch"_a)
      .def("demand", &Forecaster::demand)
      .def("overhead", &Forecaster::overhead)
      .def("roomy_peak", &Forecaster::roomy_peak)
      .def("roomy_budget", &Forecaster::roomy_budget)
      .def("smallest_budget", &smallest_budget)
      .def("predict", &predict);
  module.def("make_plan", [](py::handle source, py::handle source_limits) {
    const Trace trace = trace_from(source);
    const Limits limits = limits_from(source_limits);
    Plan plan;
    {
      const py::gil_scoped_release release;
      plan = make_plan(trace, limits);
    }
    return as_fields(plan);
  });
  module.def("simulate", [](py::handle source, py::handle source_limits, py::handle source_plan) {
    const Trace trace = trace_from(source);
    const Limits limits = limits_from(source_limits);
    const Plan plan = checked(plan_from(source_plan), trace, limits);
    return as_fields(simulate(Replays(trace, limits.machine).fold(plan.drops), plan.swaps, limits));
  });
}

}  // namespace ebbtide
