#include "device_addresses.h"

#include <c10/util/FunctionRef.h>
#include <pybind11/pybind11.h>
#include <torch/csrc/autograd/graph_task.h>

#include "allocator_cap.h"
#include "device_storages.h"
#include "python_errors.h"
#include "regions.h"

namespace ebbtide {
namespace {

namespace py = pybind11;

// One thread's. Those of a backward pass belong to a thread that may never run an operator again,
// so the end of the step takes them back.
struct Loans {
  void take_back() {
    if (!any.exchange(false)) return;
    std::vector<StorageId> lent;
    {
      const std::lock_guard lock(mutex);
      lent.swap(storages);
    }
    Accelerator* accelerator = Accelerator::get();
    if (accelerator == nullptr) return;
    accelerator->runtime.unhold(lent);
    if (past_budget.exchange(false)) switch_cap(accelerator->entered);
  }

  std::atomic<bool> any{false};
  std::atomic<bool> past_budget{false};
  std::mutex mutex;
  std::vector<StorageId> storages;
};

// Autograd has one thread for the device.
Loans& backward_loans() {
  static auto* const instance = new Loans;
  return *instance;
}

Loans& current_loans() {
  struct UntilThreadEnds : Loans {
    ~UntilThreadEnds() {
      if (any && Accelerator::get() != nullptr) Accelerator::get()->runtime.unhold(storages);
      if (past_budget) backward_loans().past_budget = backward_loans().any = true;
    }
  };
  thread_local UntilThreadEnds own;
  return torch::autograd::get_current_graph_task_id() >= 0 ? backward_loans() : own;
}

// Loads the operands, as part of the operator in progress if there is one.
void with_resident(const OperatorInfo& info, std::span<const Operand> operands, bool unbound,
                   c10::function_ref<void(Operation&)> work) {
  DeviceRuntime& runtime = Accelerator::get()->runtime;
  Operation own(info);
  own.context = device_context();
  own.context.unbound = unbound;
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

void lend_address(c10::StorageImpl* storage) {
  static const auto* const info = new OperatorInfo{.name = "data_ptr", .kind = 3};
  const std::optional<Operand> operand = as_device_operand(storage, true);
  if (!operand || Accelerator::get() == nullptr) return;
  Loans& loans = current_loans();
  const auto lend = [&](bool unbound) {
    with_resident(*info, {&*operand, 1}, unbound, [&](Operation&) {
      const StorageId held = Accelerator::get()->runtime.hold(*operand);
      const std::lock_guard lock(loans.mutex);
      loans.storages.push_back(held);
      loans.any = true;
    });
  };
  without_gil_if_held([&] {
    try {
      lend(loans.past_budget);
    } catch (const BudgetError&) {
      if (current_device_operation != nullptr) throw;
      switch_cap(false);
      loans.past_budget = loans.any = true;
      lend(true);
    }
  });
}

bool loans_pass_the_budget() { return current_loans().past_budget; }

void take_back_addresses() { current_loans().take_back(); }

void take_back_addresses_of_the_step() {
  current_loans().take_back();
  backward_loans().take_back();
}

void disown(std::span<c10::StorageImpl* const> storages, const char* reason) {
  static const auto* const info =
      new OperatorInfo{.name = "Keeping a tensor in place", .advice = "keep less"};
  for (c10::StorageImpl* storage : storages) {
    leave_alone(storage, reason);
    const std::optional<Operand> operand = as_device_operand(storage, true);
    if (!operand || Accelerator::get() == nullptr) continue;
    without_gil_if_held([&] {
      with_resident(*info, {&*operand, 1}, false, [&](Operation& operation) {
        Accelerator::get()->runtime.disown(operation, {&*operand, 1});
      });
    });
  }
}

}  // namespace ebbtide
