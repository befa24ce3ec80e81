#include "python/address_bindings.h"

#include <ATen/dlpack.h>
#include <pybind11/stl.h>
#include <torch/csrc/Storage.h>
#include <torch/csrc/autograd/python_variable.h>

#include "cpu/storages.h"
#include "device/address_identities.h"
#include "device/device_addresses.h"
#include "device/device_storages.h"
#include "python/native_patch.h"

namespace ebbtide {
namespace {

namespace py = pybind11;

// Null unless it has bytes on a managed accelerator.
c10::StorageImpl* on_accelerator(const c10::Storage& storage) {
  c10::StorageImpl* impl = storage.unsafeGetStorageImpl();
  const bool ours = impl != nullptr && EngineRegistry::find(impl->device()) != nullptr &&
                    pointer_of(impl).get() != nullptr;
  return ours ? impl : nullptr;
}

c10::StorageImpl* storage_of_tensor(void* tensor) {
  return on_accelerator(
      THPVariable_Unpack(static_cast<PyObject*>(tensor)).unsafeGetTensorImpl()->unsafe_storage());
}

py::handle address_type;

template <bool kOfStorage>
class DataPtrMethod {
 public:
  template <typename Original>
  static PyObject* call(PyObject* self, Original original) {
    c10::StorageImpl* storage = nullptr;
    if (EngineRegistry::accelerators_have_work()) {
      storage = kOfStorage ? on_accelerator(THPStorage_Unpack(self)) : storage_of_tensor(self);
    }
    if (storage == nullptr) return original();
    return or_python_error<PyObject*>(nullptr, [&] {
      // Kernels are given tensors. A storage is mostly asked only to tell it from the others.
      lend_address_to_python(storage, kOfStorage ? Loans::Kind::kSingle : Loans::Kind::kArgument);
      const AlreadyLent lent(storage);
      const auto address = py::reinterpret_steal<py::object>(original());
      if (!address) throw py::error_already_set();
      return with_identity(address, storage).release().ptr();
    });
  }

 private:
  // A subclass of Tensor may have answered with anything.
  static py::object with_identity(const py::object& address, c10::StorageImpl* storage) {
    const os::Span bytes = bytes_of(*storage);
    if (bytes.size == 0 || !PyLong_CheckExact(address.ptr())) return address;
    const auto start = reinterpret_cast<std::uintptr_t>(bytes.data);
    const std::uintptr_t identity = address_identity(storage);
    if (identity == start || address < py::int_(start) || address > py::int_(start + bytes.size)) {
      return address;
    }
    return address_type(address, start, bytes.size, identity, kOfStorage);
  }
};

void watch_data_ptr(const std::vector<py::handle>& tensor_methods, py::handle storage_method,
                    py::handle type) {
  address_type = type.inc_ref();
  NativePatch<DataPtrMethod<true>>::apply(storage_method);
  NativePatch<DataPtrMethod<false>>::apply(tensor_methods.at(0));
  if (tensor_methods.size() > 1) NativePatch<DataPtrMethod<false>, 1>::apply(tensor_methods[1]);
}

// A DLPack tensor that holds its storage in place until its consumer deletes it.
struct DlpackExport {
  DLManagedTensorVersioned exported{};
  DLManagedTensorVersioned* original = nullptr;
  std::optional<HeldAddress> held;

  ~DlpackExport() {
    held.reset();
    if (original != nullptr && original->deleter != nullptr) original->deleter(original);
  }
};

// torch has a table of functions for exports that may be written, and may have one for the others.
// Consumers keep a table's address, so it is changed in place.
template <std::size_t kIndex>
struct DlpackExchange {
  static inline DLPackExchangeAPI* table = nullptr;
  static inline DLPackExchangeAPI original{};

  // Returns false if it has another table already.
  static bool watch(DLPackExchangeAPI* api) {
    if (table != nullptr) return table == api;
    table = api;
    original = *api;
    if (api->dltensor_from_py_object_no_sync != nullptr)
      api->dltensor_from_py_object_no_sync = &view;
    api->managed_tensor_from_py_object_no_sync = &own;
    return true;
  }

  static int view(void* tensor, DLTensor* out) {
    return or_python_error(-1, [&] {
      c10::StorageImpl* storage = storage_of_tensor(tensor);
      lend_address(storage, Loans::Kind::kArgument);
      const AlreadyLent lent(storage);
      return original.dltensor_from_py_object_no_sync(tensor, out);
    });
  }

  static int own(void* tensor, DLManagedTensorVersioned** out) {
    c10::StorageImpl* storage = storage_of_tensor(tensor);
    if (storage == nullptr) return original.managed_tensor_from_py_object_no_sync(tensor, out);
    return or_python_error(-1, [&] {
      auto result = std::make_unique<DlpackExport>();
      result->held.emplace(storage, [&] {
        if (original.managed_tensor_from_py_object_no_sync(tensor, &result->original) != 0) {
          throw py::error_already_set();
        }
      });
      result->exported = *result->original;
      result->exported.manager_ctx = result.get();
      result->exported.deleter = [](DLManagedTensorVersioned* self) {
        delete static_cast<DlpackExport*>(self->manager_ctx);
      };
      *out = &result.release()->exported;
      return 0;
    });
  }
};

void watch_dlpack_exchange(const py::capsule& capsule) {
  auto* api = capsule.get_pointer<DLPackExchangeAPI>();
  TORCH_INTERNAL_ASSERT(DlpackExchange<0>::watch(api) || DlpackExchange<1>::watch(api));
}

py::object run_collective(const std::vector<std::uintptr_t>& addresses,
                          const py::function& function) {
  static const auto* const info = new OperatorInfo{
      .name = "torch.cuda.nccl", .kind = 5, .advice = "DistributedDataParallel", .builtin = false};
  std::vector<c10::StorageImpl*> storages;
  std::ranges::transform(addresses, std::back_inserter(storages), &storage_at);
  py::object result;
  run_as_device_operator(*info, storages, Reach::kAllDevices, [&] {
    const py::gil_scoped_acquire gil;
    result = function();
  });
  return result;
}

}  // namespace

void bind_addresses(py::module_& module) {
  module.def("lend_address", [](std::uintptr_t address) {
    lend_address(storage_at(address), Loans::Kind::kSingle);
  });
  module.def("watch_data_ptr", &watch_data_ptr);
  module.def("watch_dlpack_exchange", &watch_dlpack_exchange);
  module.def("run_collective", &run_collective);
}

}  // namespace ebbtide
