#include "python/pool_bindings.h"

#include <ATen/Context.h>
#include <c10/core/StorageImpl.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <pybind11/stl.h>

#include <atomic>

#include "cpu/storages.h"
#include "device/pinned_slabs.h"
#include "python/python_errors.h"

namespace ebbtide {
namespace {

namespace py = pybind11;
using namespace py::literals;

// That of torch's own CPU tensors.
constexpr Bytes kAlignment = 64;

// Any object with query() and synchronize(). The pool calls it without the GIL or its own locks.
class PythonEvent final : public Completion {
 public:
  // One wrapper an object, so that the pool can tell that blocks share an event. Needs the GIL.
  static CompletionPtr of(py::handle object) {
    if (object.is_none()) return nullptr;
    std::weak_ptr<Completion>& known = wrappers()[object.ptr()];
    CompletionPtr event = known.lock();
    if (!event) known = event = std::make_shared<PythonEvent>(object);
    return event;
  }

  explicit PythonEvent(py::handle object) : object_(object.inc_ref()) {}

  ~PythonEvent() override {
    if (Py_IsInitialized() == 0) return;
    const PyGILState_STATE gil = PyGILState_Ensure();
    // Another thread may have wrapped the object again while this one waited for the GIL.
    const auto known = wrappers().find(object_.ptr());
    if (known != wrappers().end() && known->second.expired()) wrappers().erase(known);
    Py_DECREF(object_.ptr());
    PyGILState_Release(gil);
  }

  bool done() const override {
    const py::gil_scoped_acquire gil;
    return py::bool_(object_.attr("query")());
  }

  void wait() override {
    if (Py_IsInitialized() == 0) return;
    const py::gil_scoped_acquire gil;
    object_.attr("synchronize")();
  }

  bool cancel() override { return false; }
  bool foreign() const override { return true; }

 private:
  static std::unordered_map<PyObject*, std::weak_ptr<Completion>>& wrappers() {
    static auto* const all = new std::unordered_map<PyObject*, std::weak_ptr<Completion>>;
    return *all;
  }

  py::handle object_;
};

// For a block whose tensors died unreleased: a copy on any stream may still be using it.
class AllQueuedWork final : public Completion {
 public:
  explicit AllQueuedWork(c10::DeviceType type) : type_(type) {}

  bool done() const override {
    synchronize();  // torch cannot poll a whole device
    return true;
  }
  void wait() override { synchronize(); }
  bool cancel() override { return false; }

 private:
  void synchronize() const {
    const c10::impl::VirtualGuardImpl devices(type_);
    for (c10::DeviceIndex index = 0; index < devices.deviceCount(); ++index) {
      if (may_be_busy(index)) devices.synchronizeDevice(index);
    }
  }

  // Synchronising a device that the process has not used would set up a context on it.
  bool may_be_busy(c10::DeviceIndex index) const try {
    return at::globalContext().getAcceleratorHooksInterface(type_).hasPrimaryContext(index);
  } catch (const c10::NotImplementedError&) {
    return true;
  }

  c10::DeviceType type_;
};

// The context of a block's storage. It tells the storage from a later one at the same address,
// and keeps its memory valid for as long as any tensor points at it.
struct Lease {
  std::weak_ptr<PinnedPool> pool;
  std::byte* data;
  std::shared_ptr<std::byte> slab;
  CompletionPtr if_dropped;
  std::atomic<bool> released = false;
};

void end_lease(void* context) {
  const std::unique_ptr<Lease> lease(static_cast<Lease*>(context));
  if (lease->released) return;
  if (const auto pool = lease->pool.lock()) pool->release(lease->data, lease->if_dropped);
}

// For calls that reach an event or the driver. The pool's other calls take only a short lock, under
// which nothing waits for the GIL.
template <typename Function>
auto call_pool(Function function) {
  try {
    const py::gil_scoped_release release;
    return function();
  } catch (...) {
    rethrow_for_python();
  }
}

class TensorPool {
 public:
  TensorPool(Bytes cap, Bytes largest_slab, const std::optional<std::string>& device_type) {
    std::shared_ptr<SlabSource> source;
    if (device_type) {
      const c10::DeviceType type = c10::Device(*device_type).type();
      source = pinned_slabs(type);
      if_dropped_ = std::make_shared<AllQueuedWork>(type);
    }
    pool_ = std::make_shared<PinnedPool>(
        PoolOptions{.cap = cap, .largest_slab = largest_slab, .alignment = kAlignment}, source);
  }

  TensorPool(const TensorPool&) = delete;
  TensorPool& operator=(const TensorPool&) = delete;
  // The engine may be the last to let go of it, and cannot wait for Python's events.
  ~TensorPool() { pool_->drain(); }

  void acquire(std::uintptr_t empty_storage, Bytes size) {
    std::byte* data = call_pool([&] { return pool_->acquire(size).data; });
    auto* lease = new Lease{pool_, data, pool_->keep_alive(data), if_dropped_};
    c10::StorageImpl& storage = *storage_at(empty_storage);
    storage.set_data_ptr_noswap({data, lease, &end_lease, c10::Device(c10::kCPU)});
    storage.set_nbytes(static_cast<std::size_t>(size));
    storage.set_resizable(false);
  }

  void release(std::uintptr_t storage, Bytes offset, py::handle event) {
    auto* lease =
        storage_at(storage)->_mutable_data_ptr_no_checks().cast_context<Lease>(&end_lease);
    if (lease == nullptr || lease->pool.lock() != pool_) {
      throw py::value_error(
          "ebbtide: this tensor does not belong to this pool. Release a tensor that its acquire() "
          "returned, or a view of one.");
    }
    if (offset != 0) {
      throw py::value_error("ebbtide: this view starts " + std::to_string(offset) +
                            " bytes into its block, and blocks are released whole. Release the "
                            "tensor that acquire() returned, once no part of it is needed.");
    }
    const CompletionPtr wrapped = PythonEvent::of(event);
    if (lease->released.exchange(true)) {
      throw py::value_error(
          "ebbtide: this tensor has already been released. Release each block once, and do not "
          "use it afterwards.");
    }
    pool_->release(lease->data, wrapped);
  }

  void reset() {
    call_pool([&] {
      if (if_dropped_) if_dropped_->wait();
      pool_->forget_events();
    });
  }

  const std::shared_ptr<PinnedPool>& blocks() { return pool_; }

 private:
  std::shared_ptr<PinnedPool> pool_;
  CompletionPtr if_dropped_;
};

}  // namespace

std::shared_ptr<PinnedPool> blocks_of(py::handle pool) {
  return pool.is_none() ? nullptr : pool.cast<TensorPool&>().blocks();
}

void bind_pool(py::module_& module) {
  py::class_<TensorPool>(module, "Pool")
      .def(py::init<Bytes, Bytes, const std::optional<std::string>&>(), py::kw_only(), "cap"_a,
           "largest_slab"_a, "device_type"_a)
      .def("acquire", &TensorPool::acquire)
      .def("release", &TensorPool::release)
      .def("reset", &TensorPool::reset)
      .def("trim", [](TensorPool& pool) { call_pool([&] { pool.blocks()->trim(); }); })
      .def("poll", [](TensorPool& pool) { call_pool([&] { pool.blocks()->poll(); }); })
      .def("held", [](TensorPool& pool) { return pool.blocks()->held(); })
      .def("pageable", [](TensorPool& pool) { return pool.blocks()->pageable(); });
}

}  // namespace ebbtide
