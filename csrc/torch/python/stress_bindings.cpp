#include "python/stress_bindings.h"

#include <pybind11/stl.h>

#include "cpu/storages.h"
#include "dispatch/operator_traits.h"
#include "engine_registry.h"
#include "python/without_gil.h"
#include "rows/in_blocks.h"

namespace ebbtide {
namespace {

namespace py = pybind11;
using namespace py::literals;

// Makes system calls of one kind fail: `count` of them, after `skip` have passed.
struct CallFault {
  static inline std::atomic<os::Call> call;
  static inline std::atomic<int> code, skip, count, seen;

  static int answer(os::Call asked) {
    if (asked != call) return 0;
    const int place = seen++ - skip;
    return place >= 0 && place < count ? code.load() : 0;
  }
};

void fail_calls(os::Call call, int code, int skip, int count) {
  CallFault::call = call;
  CallFault::code = code;
  CallFault::skip = skip;
  CallFault::count = count;
  CallFault::seen = 0;
  os::set_fault_hook(&CallFault::answer);
}

int stop_failing() {
  os::set_fault_hook(nullptr);
  return CallFault::seen;
}

void push_out(bool drop) {
  without_gil(
      [&] { EngineRegistry::for_each_engine([&](Engine& engine) { engine.push_out(drop); }); });
}

std::vector<int> written_arguments(const std::string& name, const std::string& overload) {
  const auto op = c10::Dispatcher::singleton().findSchemaOrThrow(name.c_str(), overload.c_str());
  std::vector<int> written;
  for (const auto& [index, writes, declared] : OperatorTraits(op).data_arguments) {
    if (writes) written.push_back(index);
  }
  return written;
}

}  // namespace

void bind_stress(py::module_& module) {
  py::module_ stress = module.def_submodule("stress");
  py::enum_<os::Call>(stress, "Call")
      .value("map", os::Call::kMap)
      .value("map_file", os::Call::kMapFile)
      .value("move", os::Call::kMove)
      .value("protect", os::Call::kProtect)
      .value("allocate", os::Call::kAllocate)
      .value("read", os::Call::kRead)
      .value("write", os::Call::kWrite);
  stress.def("fail_calls", &fail_calls, "call"_a, "code"_a, "skip"_a, "count"_a);
  stress.def("stop_failing", &stop_failing);
  stress.def("written_arguments", &written_arguments);
  stress.def("set_smallest", [](Bytes size) { smallest_in_ram = size; });
  stress.def("force_blocks", [](Bytes size) { forced_block_size = size; });
  stress.def("plan_at_once", [](bool on) { plans_at_once = on; });
  stress.def("address_of", [](std::uintptr_t storage) {
    return os::address_of(bytes_of(*storage_at(storage)).data);
  });
  stress.def("check_invariants", [] {
    without_gil([] { EngineRegistry::for_each_engine(std::mem_fn(&Engine::check_invariants)); });
  });
  stress.def("push_out", &push_out, "drop"_a);
}

}  // namespace ebbtide
