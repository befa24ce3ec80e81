// A step's record, in the form that ebbtide._recording reads.
#pragma once

#include <pybind11/pybind11.h>

#include "engine/steps/step_record.h"

namespace ebbtide {

pybind11::dict as_fields(const Counters& counters);
// Storages are named by their index in the trace, and times count from the step's start.
pybind11::dict as_fields(const StepRecord& record);

void bind_records(pybind11::module_& module);

}  // namespace ebbtide
