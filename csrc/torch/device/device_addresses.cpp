#include "device/device_addresses.h"

#include <c10/util/ScopeExit.h>
#include <pybind11/pybind11.h>
#include <torch/csrc/autograd/graph_task.h>

#include "cpu/storages.h"
#include "device/address_identities.h"
#include "device/device_storages.h"
#include "dispatch/regions.h"
#include "python/python_errors.h"

namespace ebbtide {
namespace {

namespace py = pybind11;

Borrower borrower_at(const void* place) {
  return Borrower{reinterpret_cast<std::uintptr_t>(place)};
}

// One thread's loans. The flag keeps operators from asking the runtime in vain.
struct ThreadLoans {
  void end_brief() {
    Accelerator* accelerator = Accelerator::get();
    if (accelerator == nullptr || !any || !any.exchange(false)) return;
    accelerator->runtime.end_brief_loans(borrower_at(this));
  }

  std::atomic<bool> any{false};  // since its last operator
};

// Autograd has one thread for the device. It may never run an operator again, so the end of the
// step stands for one.
ThreadLoans& backward_loans() {
  static auto* const instance = new ThreadLoans;
  return *instance;
}

ThreadLoans& current_loans() {
  struct UntilThreadEnds : ThreadLoans {
    ~UntilThreadEnds() { end_brief(); }
  };
  thread_local UntilThreadEnds own;
  return torch::autograd::get_current_graph_task_id() >= 0 ? backward_loans() : own;
}

// Those whose addresses Python has taken within this thread's custom operator.
thread_local std::vector<WeakStorage> addressed_in_operator;

const OperatorInfo& taking_an_address() {
  static const auto* const info = new OperatorInfo{.name = "data_ptr", .kind = 3};
  return *info;
}

// A bare storage is taken over now, or the next operator would do that and then move it.
std::optional<Operand> operand_to_lend(c10::StorageImpl* storage) {
  if (!Accelerator::has_work() || EngineWork::active()) return std::nullopt;
  return current_device_operation != nullptr ? as_device_operand(storage, true)
                                             : manage(storage, true, {});
}

// Loads the operands, as part of the operator in progress if there is one.
void with_resident(const OperatorInfo& info, std::span<const Operand> operands,
                   c10::function_ref<void(Operation&)> work) {
  DeviceRuntime& runtime = Accelerator::get()->runtime;
  Operation own(info);
  own.context = device_context();
  Operation& operation = current_device_operation != nullptr ? *current_device_operation : own;
  std::exception_ptr failure;
  try {
    runtime.use(operation, operands);
    work(operation);
  } catch (...) {
    failure = std::current_exception();
  }
  if (own.begun) runtime.end(own, {});
  if (failure) std::rethrow_exception(failure);
}

// A rebuild may wait for a thread that needs the GIL.
template <typename Function>
void without_gil_if_held(Function function) {
  try {
    std::optional<py::gil_scoped_release> release;
    if (Py_IsInitialized() != 0 && PyGILState_Check() != 0) release.emplace();
    function();
  } catch (...) {
    if (current_device_operation != nullptr) throw;
    rethrow_for_python();
  }
}

}  // namespace

void lend_address(c10::StorageImpl* storage, Loans::Kind kind) {
  const std::optional<Operand> operand = operand_to_lend(storage);
  if (!operand) return;
  DeviceRuntime& runtime = Accelerator::get()->runtime;
  const Operation* running = current_device_operation;
  if (running != nullptr && runtime.is_pinned_by(*running, *operand)) return;
  ThreadLoans& loans = current_loans();
  const Loans::Request request{borrower_at(&loans), kind};
  loans.any = true;
  if (runtime.renew_loan(*operand, request)) return;
  without_gil_if_held([&] {
    with_resident(taking_an_address(), {&*operand, 1}, [&](Operation& operation) {
      runtime.lend(*operand, request, /*brief=*/!operation.bound);
    });
  });
}

void lend_address_to_python(c10::StorageImpl* storage, Loans::Kind kind) {
  const Operation* running = current_device_operation;
  if (running != nullptr && !running->info.builtin) {
    addressed_in_operator.push_back(weak_storage(storage));
  }
  lend_address(storage, kind);
}

void on_device_address_taken(c10::StorageImpl* storage) {
  if (storage == AlreadyLent::storage()) return;
  (LastingAddresses::active() ? lend_address_to_python : lend_address)(storage,
                                                                       Loans::Kind::kArgument);
}

void before_device_operator() {
  const ThreadLoans& loans = current_loans();
  if (loans.any) Accelerator::get()->runtime.unprotect_loans(borrower_at(&loans));
}

void extend_addresses_past(const Operation& operation) {
  if (addressed_in_operator.empty()) return;
  DeviceRuntime& runtime = Accelerator::get()->runtime;
  ThreadLoans& loans = current_loans();
  for (const WeakStorage& addressed : std::exchange(addressed_in_operator, {})) {
    const c10::intrusive_ptr<c10::StorageImpl> storage = addressed.lock();
    const std::optional<Operand> operand = as_device_operand(storage.get(), true);
    if (!operand || !runtime.is_pinned_by(operation, *operand)) continue;
    loans.any = true;
    runtime.lend(*operand, {borrower_at(&loans), Loans::Kind::kSingle}, /*brief=*/!operation.bound);
  }
}

void after_device_operator() { current_loans().end_brief(); }

void take_back_addresses_of_the_step() {
  if (Accelerator::get() == nullptr) return;
  current_loans().end_brief();
  backward_loans().end_brief();
  Accelerator::get()->runtime.end_unprotected_loans();
  forget_address_identities();
}

// It is a borrower that runs no operator, so its one loan stays protected.
HeldAddress::HeldAddress(c10::StorageImpl* storage, c10::function_ref<void()> take) {
  const std::optional<Operand> operand = operand_to_lend(storage);
  if (!operand) {
    count_export(storage, 1);
    auto undo = c10::make_scope_exit([&] { count_export(storage, -1); });
    take();
    undo.release();
    unmanaged_ = storage;
    return;
  }
  DeviceRuntime& runtime = Accelerator::get()->runtime;
  try {
    without_gil_if_held([&] {
      with_resident(taking_an_address(), {&*operand, 1}, [&](Operation&) {
        runtime.lend(*operand, {borrower_at(this), Loans::Kind::kSingle}, /*brief=*/true);
      });
    });
    const AlreadyLent lent(storage);
    take();
  } catch (...) {
    runtime.end_brief_loans(borrower_at(this));
    throw;
  }
  runtime.watch_again(borrower_at(this));
}

HeldAddress::~HeldAddress() {
  if (unmanaged_ != nullptr) count_export(unmanaged_, -1);
  if (Accelerator::has_work()) Accelerator::get()->runtime.end_brief_loans(borrower_at(this));
}

void run_as_device_operator(const OperatorInfo& info, std::span<c10::StorageImpl* const> storages,
                            c10::function_ref<void()> work) {
  std::vector<Operand> operands;
  for (c10::StorageImpl* storage : storages) {
    if (const auto operand = operand_to_lend(storage)) operands.push_back(*operand);
  }
  if (!Accelerator::has_work()) return work();
  const bool outermost = current_device_operation == nullptr;
  if (outermost) before_device_operator();
  without_gil_if_held([&] {
    with_resident(info, operands, [&](Operation& operation) {
      const auto restore =
          c10::make_scope_exit([&, outer = std::exchange(current_device_operation, &operation),
                                in_kernel = std::exchange(operation.in_kernel, true)] {
            current_device_operation = outer;
            operation.in_kernel = in_kernel;
          });
      work();
      if (outermost) extend_addresses_past(operation);
    });
  });
}

void disown(std::span<c10::StorageImpl* const> storages, const char* reason) {
  static const auto* const info =
      new OperatorInfo{.name = "Keeping a tensor in place", .advice = "keep less"};
  for (c10::StorageImpl* storage : storages) {
    leave_alone(storage, reason);
    const std::optional<Operand> operand = as_device_operand(storage, true);
    if (!operand || Accelerator::get() == nullptr) continue;
    without_gil_if_held([&] {
      with_resident(*info, {&*operand, 1}, [&](Operation& operation) {
        Accelerator::get()->runtime.disown(operation, {&*operand, 1});
      });
    });
  }
}

}  // namespace ebbtide
