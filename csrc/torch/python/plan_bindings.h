// Traces, limits and plans, to and from the classes of ebbtide.planning.
#pragma once

#include <pybind11/pybind11.h>

#include "plan/simulator.h"

namespace ebbtide {

// Fields for the dataclasses of the same names.
pybind11::tuple as_fields(const Trace& trace);  // the operators' and the storages'
pybind11::dict as_fields(const Limits& limits);
pybind11::dict as_fields(const Prediction& prediction);

// From a policy's name. Throws PlanError for another.
SavePolicy policy_from(const std::optional<std::string>& policy);
// Throws PlanError for a field of the wrong type.
Plan plan_from(pybind11::handle source);

void bind_planning(pybind11::module_& module);

}  // namespace ebbtide
