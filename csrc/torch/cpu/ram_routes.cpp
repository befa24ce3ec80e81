#include "cpu/ram_routes.h"

#include <c10/util/ScopeExit.h>
#include <pybind11/stl.h>
#include <torch/csrc/Storage.h>
#include <torch/csrc/autograd/python_variable.h>

#include "cpu/storages.h"
#include "dispatch/regions.h"
#include "engine_registry.h"
#include "python/native_patch.h"
#include "python/without_gil.h"
#include "replay/capture.h"

namespace ebbtide {
namespace {

namespace py = pybind11;

PyTypeObject* tensor_type = nullptr;
PyTypeObject* storage_type = nullptr;
std::vector<std::string> library_folders;

std::optional<Operand> large_in_ram(PyObject* object) {
  if (object == nullptr) return std::nullopt;
  if (PyObject_TypeCheck(object, storage_type) != 0) {
    return as_operand(THPStorage_Unpack(object).unsafeGetStorageImpl(), false);
  }
  if (PyObject_TypeCheck(object, tensor_type) == 0) return std::nullopt;
  const c10::Storage& storage = THPVariable_Unpack(object).unsafeGetTensorImpl()->unsafe_storage();
  return as_operand(storage.unsafeGetStorageImpl(), false);
}

// Without the GIL, another thread could give the tensor a new storage.
c10::intrusive_ptr<c10::StorageImpl> keep_alive(const Operand& operand) {
  return c10::intrusive_ptr<c10::StorageImpl>::reclaim_copy(
      static_cast<c10::StorageImpl*>(operand.handle));
}

bool called_by_a_library() {
  PyFrameObject* frame = PyEval_GetFrame();
  if (frame == nullptr) return true;
  const auto code =
      py::reinterpret_steal<py::object>(reinterpret_cast<PyObject*>(PyFrame_GetCode(frame)));
  const auto file = py::reinterpret_steal<py::bytes>(
      PyUnicode_EncodeFSDefault(reinterpret_cast<PyCodeObject*>(code.ptr())->co_filename));
  if (!file) throw py::error_already_set();
  return std::ranges::any_of(library_folders, [&](const std::string& folder) {
    return std::string_view(file).find(folder) != std::string_view::npos;
  });
}

// It forgets the address before it returns.
struct ReadingRoute {
  template <typename Original>
  static PyObject* call(PyObject* tensor, Original original) {
    const std::optional<Operand> operand = large_in_ram(tensor);
    if (!operand || !cpu_engine().has_work()) return original();
    return or_python_error<PyObject*>(nullptr, [&] {
      const auto alive = keep_alive(*operand);
      const StorageId id = without_gil([&] {
        return EngineRegistry::cpu().begin_reading(operand->bytes.data, current_context());
      });
      const auto done = c10::make_scope_exit([&] { EngineRegistry::cpu().end_reading(id); });
      return original();
    });
  }
};

// It returns a view, or a bare address. Libraries take those of all weights, to compare them or to
// use them at once, and a lent storage moves slowly. So a bare one is lent only to the program.
template <bool kBare>
struct LendingRoute {
  template <typename Original>
  static PyObject* call(PyObject* tensor, Original original) {
    const std::optional<Operand> operand = large_in_ram(tensor);
    if (!operand) return original();
    return or_python_error<PyObject*>(nullptr, [&] {
      if (!kBare || !called_by_a_library())
        mark_external_view(static_cast<c10::StorageImpl*>(operand->handle));
      if (cpu_engine().has_work()) {
        const auto alive = keep_alive(*operand);
        without_gil([&] { EngineRegistry::cpu().expose(operand->bytes.data, current_context()); });
      }
      return original();
    });
  }
};

// Native code that reads a tensor unannounced still needs the guards' signals.
template <void (*kRepair)()>
struct SignalSetter {
  template <typename Original>
  static PyObject* call(PyObject* /*argument*/, Original original) {
    PyObject* result = original();
    kRepair();
    return result;
  }
};

template <typename Wrapper, int... kInstances>
void patch_each(const std::vector<py::handle>& callables,
                std::integer_sequence<int, kInstances...> /*instances*/) {
  TORCH_INTERNAL_ASSERT(callables.size() <= sizeof...(kInstances));
  ((kInstances < std::ssize(callables)
        ? NativePatch<Wrapper, kInstances>::apply(callables[kInstances])
        : void()),
   ...);
}

void watch_ram_routes(py::handle tensor_class, py::handle storage_class, py::handle parameter_class,
                      py::handle reader, const std::vector<py::handle>& views,
                      const std::vector<py::handle>& addresses,
                      std::vector<std::string> libraries) {
  tensor_type = reinterpret_cast<PyTypeObject*>(tensor_class.inc_ref().ptr());
  storage_type = reinterpret_cast<PyTypeObject*>(storage_class.inc_ref().ptr());
  set_parameter_type(parameter_class.inc_ref().ptr());
  library_folders = std::move(libraries);
  NativePatch<ReadingRoute>::apply(reader);
  patch_each<LendingRoute<false>>(views, std::make_integer_sequence<int, 3>());
  patch_each<LendingRoute<true>>(addresses, std::make_integer_sequence<int, 3>());
}

void watch_signal_setters(const std::vector<py::handle>& handler_setters, py::handle mask_setter) {
  patch_each<SignalSetter<&Guard::restore_handler>>(handler_setters,
                                                    std::make_integer_sequence<int, 4>());
  NativePatch<SignalSetter<&Guard::unblock_signals>>::apply(mask_setter);
  Guard::unblock_signals();
}

}  // namespace

void bind_ram_routes(py::module_& module) {
  module.def("watch_ram_routes", &watch_ram_routes);
  module.def("mark_external_view",
             [](std::uintptr_t storage) { mark_external_view(storage_at(storage)); });
  module.def("before_finalizing",
             [] { without_gil([] { EngineRegistry::cpu().before_finalizing(); }); });
  module.def("make_room_for_library", [](Bytes size) {
    without_gil([&] { EngineRegistry::cpu().make_room_for_library(size); });
  });
  module.def("make_room_for_exit",
             [] { without_gil([] { EngineRegistry::cpu().make_room_for_exit(); }); });
  module.def("watch_signal_setters", &watch_signal_setters);
  module.def("set_stock_kernels", [](bool stock) {
    return without_gil(
        [&] { return EngineRegistry::cpu().set_stock_kernels(stock, current_context()); });
  });
}

}  // namespace ebbtide
