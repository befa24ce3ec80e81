#include "device/extension_calls.h"

#include <dlfcn.h>
#include <torch/csrc/autograd/python_variable.h>

#include "device/device_addresses.h"
#include "device/device_storages.h"
#include "dispatch/call.h"
#include "engine_registry.h"
#include "python/native_patch.h"
#include "python/without_gil.h"
#include "replay/capture.h"

namespace ebbtide {
namespace {

namespace py = pybind11;

constexpr int kDeepestList = 4;

struct ExtensionFunction {
  PyCFunction original;
  OperatorInfo info;
};

// By the object that pybind11 gives each function as its `self`. The GIL covers both.
auto* const extension_functions = new std::unordered_map<PyObject*, ExtensionFunction>;
PyTypeObject* extension_tensor_type = nullptr;

bool hides_addresses_in_ram() { return !compat::kHasMaterializer<> && cpu_engine().has_work(); }

struct PassedStorages {
  void add(PyObject* value, int depth = 0) {
    if (value == nullptr || depth > kDeepestList ||
        !(EngineRegistry::accelerators_have_work() || hides_addresses_in_ram())) {
      return;
    }
    if (PyObject_TypeCheck(value, extension_tensor_type) != 0) {
      add(THPVariable_Unpack(value).unsafeGetTensorImpl()->unsafe_storage());
    } else if (PyList_Check(value) || PyTuple_Check(value)) {
      for (PyObject* item : std::span(PySequence_Fast_ITEMS(value), Py_SIZE(value))) {
        add(item, depth + 1);
      }
    } else if (PyDict_Check(value)) {
      for (const auto item : py::reinterpret_borrow<py::dict>(value)) {
        add(item.second.ptr(), depth + 1);
      }
    }
  }

  void add(const c10::Storage& storage) {
    if (storage && EngineRegistry::find(storage.device()) != nullptr) on_device.push_back(storage);
    if (hides_addresses_in_ram() && as_operand(storage.unsafeGetStorageImpl(), false)) {
      in_ram.push_back(storage);
    }
  }

  std::vector<c10::Storage> on_device;
  std::vector<c10::Storage> in_ram;
};

PyObject* call_on_accelerator(const OperatorInfo& info, const std::vector<c10::Storage>& arguments,
                              c10::function_ref<PyObject*()> call) {
  std::vector<c10::StorageImpl*> storages;
  std::ranges::transform(arguments, std::back_inserter(storages),
                         &c10::Storage::unsafeGetStorageImpl);
  py::object result;
  run_as_device_operator(info, storages, Reach::kItsDevices, [&] {
    const py::gil_scoped_acquire gil;
    const LastingAddresses lasting;
    result = py::reinterpret_steal<py::object>(call());
    if (!result) throw py::error_already_set();
  });
  if (!Call::any_on_accelerator()) {
    PassedStorages made;
    made.add(result.ptr());
    without_gil([&] {
      for (const c10::Storage& storage : made.on_device)
        manage(storage.unsafeGetStorageImpl(), false, {});
    });
  }
  return result.release().ptr();
}

template <typename... Arguments>
PyObject* call_with(PyObject* self, const PassedStorages& passed, Arguments... arguments) {
  const ExtensionFunction& function = extension_functions->at(self);
  const auto call = [&] {
    return cast_function<PyObject* (*)(PyObject*, Arguments...)>(function.original)(self,
                                                                                    arguments...);
  };
  // It is taken to use the address of each argument.
  std::optional<UnwatchedExtension> unwatched;
  if (hides_addresses_in_ram()) unwatched.emplace();
  for (const c10::Storage& storage : passed.in_ram) {
    const std::byte* data = bytes_of(*storage.unsafeGetStorageImpl()).data;
    without_gil([&] { EngineRegistry::cpu().expose(data, current_context()); });
  }
  if (passed.on_device.empty()) return call();
  return call_on_accelerator(function.info, passed.on_device, call);
}

// The two conventions that versions of pybind11 use.
PyObject* call_with_tuple(PyObject* self, PyObject* positional, PyObject* keywords) {
  return or_python_error<PyObject*>(nullptr, [&] {
    PassedStorages passed;
    passed.add(positional);
    passed.add(keywords);
    return call_with(self, passed, positional, keywords);
  });
}

PyObject* call_with_vector(PyObject* self, PyObject* const* values, Py_ssize_t positional,
                           PyObject* names) {
  return or_python_error<PyObject*>(nullptr, [&] {
    PassedStorages passed;
    const Py_ssize_t count = positional + (names != nullptr ? PyTuple_GET_SIZE(names) : 0);
    for (PyObject* value : std::span(values, count)) passed.add(value, 1);
    return call_with(self, passed, values, positional, names);
  });
}

// pybind11 gives each function a definition of its own, and a `self` that is no module.
void watch_extension_function(py::handle callable, py::handle tensor_type, std::string name) {
  extension_tensor_type = reinterpret_cast<PyTypeObject*>(tensor_type.ptr());
  if (!PyCFunction_Check(callable.ptr())) return;
  auto* function = reinterpret_cast<PyCFunctionObject*>(callable.ptr());
  PyObject* self = function->m_self;
  const int flags = function->m_ml->ml_flags;
  const bool of_pybind =
      self != nullptr &&
      (PyCapsule_CheckExact(self) ||
       std::string_view(Py_TYPE(self)->tp_name).find("function_record") != std::string_view::npos);
  if (!of_pybind || extension_functions->contains(self) ||
      (flags != (METH_VARARGS | METH_KEYWORDS) && flags != (METH_FASTCALL | METH_KEYWORDS))) {
    return;
  }
  const Hash kind = std::hash<std::string>()(name) | 1U;
  extension_functions->emplace(
      py::handle(self).inc_ref().ptr(),
      ExtensionFunction{function->m_ml->ml_meth,
                        {.name = std::move(name), .kind = kind, .builtin = false}});
  function->m_ml->ml_meth = (flags & METH_FASTCALL) != 0
                                ? cast_function<PyCFunction>(&call_with_vector)
                                : cast_function<PyCFunction>(&call_with_tuple);
}

// Only a library that links this can turn a Python object into a tensor.
bool links_torch_python(const std::string& path) {
  void* library = dlopen(path.c_str(), RTLD_LAZY | RTLD_NOLOAD);
  if (library == nullptr) return false;
  const bool links = dlsym(library, "THPVariableClass") != nullptr;
  dlclose(library);
  return links;
}

}  // namespace

void bind_extension_calls(py::module_& module) {
  module.def("watch_extension_function", &watch_extension_function);
  module.def("links_torch_python", &links_torch_python);
}

}  // namespace ebbtide
