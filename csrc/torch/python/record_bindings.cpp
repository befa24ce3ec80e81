#include "python/record_bindings.h"

#include <c10/core/ScalarType.h>
#include <pybind11/stl.h>

#include <unordered_map>

#include "python/activities.h"
#include "python/origins.h"
#include "python/plan_bindings.h"
#include "trace/timing.h"

namespace ebbtide {
namespace {

namespace py = pybind11;
using namespace py::literals;

py::dict timeline_fields(const StepTimeline::Step& step, const Trace& trace) {
  std::unordered_map<StorageId, SlotIndex> slots;
  for (SlotIndex slot = 0; slot < std::ssize(trace.slots); ++slot) {
    slots[trace.slots[slot].storage.id] = slot;
  }
  const auto slot_of = [&](StorageId id) {
    const auto entry = slots.find(id);
    return entry == slots.end() ? std::nullopt : std::optional(entry->second);
  };
  const Seconds zero = step.time.start;
  py::list away;
  py::list operators;
  py::list entries;
  py::list intents;
  for (const StorageId id : step.away) {
    if (const auto slot = slot_of(id)) away.append(*slot);
  }
  for (const auto& [time, allocated, reserved, origin] : step.operators) {
    operators.append(py::make_tuple(time.start - zero, time.end - zero, allocated, reserved,
                                    origin.phase, origin.site, origin.model, origin.call,
                                    origin.node));
  }
  for (const auto& [activity, reason, id, size, asked, time] : step.entries) {
    entries.append(py::make_tuple(static_cast<int>(activity), static_cast<int>(reason), slot_of(id),
                                  size, asked - zero, time.start - zero, time.end - zero));
  }
  for (const auto& [id, drop, to_disk, from, until] : step.intents) {
    if (const auto slot = slot_of(id)) {
      intents.append(py::make_tuple(*slot, drop, to_disk, from,
                                    until > trace.size() ? std::nullopt : std::optional(until)));
    }
  }
  py::dict forms;
  for (const auto& [id, form] : step.forms) {
    const auto slot = slot_of(id);
    if (!slot) continue;
    const std::vector sizes(form.sizes.begin(), form.sizes.begin() + form.rank);
    const std::string dtype(c10::getDtypeNames(static_cast<c10::ScalarType>(form.dtype)).first);
    forms[py::int_(*slot)] = py::make_tuple(dtype, py::tuple(py::cast(sizes)));
  }
  return py::dict("seconds"_a = step.time.end - zero, "forms"_a = forms, "away"_a = away,
                  "operators"_a = operators, "entries"_a = entries, "intents"_a = intents,
                  "overflowed"_a = step.overflowed);
}

}  // namespace

py::dict as_fields(const Counters& counters) {
  return py::dict(
      "steps"_a = counters.steps, "inferred_steps"_a = counters.inferred_steps,
      "over_budget_bytes"_a = counters.over_budget_bytes, "peak_bytes"_a = counters.peak_bytes,
      "swapped_out_bytes"_a = counters.swapped_out_bytes,
      "swapped_in_bytes"_a = counters.swapped_in_bytes, "written_bytes"_a = counters.written_bytes,
      "host_written_bytes"_a = counters.host_written_bytes, "copies"_a = counters.copies,
      "compacted_bytes"_a = counters.compacted_bytes, "dropped_bytes"_a = counters.dropped_bytes,
      "recomputed_bytes"_a = counters.recomputed_bytes, "sliced_bytes"_a = counters.sliced_bytes,
      "replay_seconds"_a = counters.replay_seconds, "stall_seconds"_a = counters.stall_seconds,
      "demand_loads"_a = counters.demand_loads, "rescues"_a = counters.rescues,
      "revoked_addresses"_a = counters.revoked_addresses, "plans_built"_a = counters.plans_built,
      "unmanaged_bytes"_a = counters.unmanaged_bytes);
}

py::dict as_fields(const StepRecord& record) {
  Trace trace = record.trace;
  settle_times(trace, record.interference_seconds);
  return py::dict(
      "trace"_a = as_fields(trace), "limits"_a = as_fields(record.limits),
      "journal"_a = timeline_fields(record.timeline, trace), "sites"_a = sites(),
      "overhead"_a = record.overhead, "released_code"_a = record.released_code,
      "headroom"_a = record.headroom, "smallest_budget"_a = record.smallest_budget,
      "partial"_a = record.partial, "number"_a = record.number,
      "counters"_a = as_fields(record.counters),
      "prediction"_a = record.prediction ? py::object(as_fields(*record.prediction)) : py::none());
}

void bind_records(py::module_& module) {
  module.def("watch_frames", &watch_frames);
  module.def("waits", [] {
    const Waits waits = waits_so_far();
    return std::pair(waits.stalled, waits.awaited);
  });
}

}  // namespace ebbtide
