#include "device_addresses.h"

#include <c10/util/FunctionRef.h>
#include <pybind11/pybind11.h>

#include "allocator_cap.h"
#include "device_storages.h"
#include "python_errors.h"
#include "regions.h"

namespace ebbtide {
namespace {

namespace py = pybind11;

struct Loans {
  Loans() = default;
  Loans(const Loans&) = delete;
  Loans& operator=(const Loans&) = delete;
  ~Loans() { take_back(); }

  void take_back() noexcept {
    if (storages.empty()) return;
    if (Accelerator* accelerator = Accelerator::get()) accelerator->runtime.unhold(storages);
    storages.clear();
    past_budget = false;
  }

  std::vector<StorageId> storages;
  bool past_budget = false;
};

thread_local Loans loans;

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
  const auto lend = [&](bool unbound) {
    with_resident(*info, {&*operand, 1}, unbound, [&](Operation&) {
      loans.storages.push_back(Accelerator::get()->runtime.hold(*operand));
    });
  };
  without_gil_if_held([&] {
    try {
      lend(loans.past_budget);
    } catch (const BudgetError&) {
      if (current_device_operation != nullptr) throw;
      switch_cap(false);
      loans.past_budget = true;
      lend(true);
    }
  });
}

bool loans_pass_the_budget() { return loans.past_budget; }

void take_back_addresses() {
  const bool lifted = loans.past_budget;
  loans.take_back();
  if (lifted && Accelerator::get() != nullptr) switch_cap(Accelerator::get()->entered);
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
