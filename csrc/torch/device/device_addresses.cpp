#include "device/device_addresses.h"

#include <c10/util/ScopeExit.h>
#include <pthread.h>
#include <pybind11/pybind11.h>

#include "device/address_identities.h"
#include "device/kernel_errors.h"
#include "dispatch/call.h"
#include "dispatch/regions.h"
#include "engine_registry.h"
#include "python/python_errors.h"

namespace ebbtide {
namespace {

namespace py = pybind11;

Borrower borrower_at(const void* place) {
  return Borrower{reinterpret_cast<std::uintptr_t>(place)};
}

// One thread's loans. It knows on which devices it has any, so that operators do not ask in vain.
class ThreadLoans {
 public:
  ThreadLoans() = default;
  ThreadLoans(const ThreadLoans&) = delete;
  ThreadLoans& operator=(const ThreadLoans&) = delete;
  ~ThreadLoans() { end_all_brief(); }

  Loans::Request request(const Accelerator& accelerator, Loans::Kind kind) {
    devices_ |= bit(accelerator);
    return {borrower_at(this), kind};
  }

  void unprotect(Accelerator& accelerator) const {
    if ((devices_ & bit(accelerator)) == 0) return;
    accelerator.backend.with_loans([&](Loans& loans) { loans.unprotect(borrower_at(this)); });
  }

  void end_brief(Accelerator& accelerator) {
    if ((devices_ & bit(accelerator)) == 0) return;
    devices_ &= ~bit(accelerator);
    accelerator.backend.with_loans([&](Loans& loans) { loans.end_brief(borrower_at(this)); });
  }

  void end_all_brief() {
    EngineRegistry::for_each_accelerator([&](Accelerator& each) { end_brief(each); });
  }

 private:
  static std::uint64_t bit(const Accelerator& accelerator) {
    return std::uint64_t{1} << static_cast<unsigned>(accelerator.device.id().index());
  }

  std::atomic<std::uint64_t> devices_{0};  // since its last operator on each
};

// A thread's loans end at its next operator. Autograd's threads may never run another, so theirs
// end with the step.
class BackwardLoans {
 public:
  static BackwardLoans& all() {
    static auto* const instance = [] {
      pthread_atfork(nullptr, nullptr, [] { new (&all()) BackwardLoans; });
      return new BackwardLoans;
    }();
    return *instance;
  }

  std::shared_ptr<ThreadLoans> add_thread() {
    auto loans = std::make_shared<ThreadLoans>();
    const std::lock_guard held(mutex_);
    std::erase_if(threads_, [](const auto& thread) { return thread.expired(); });
    threads_.push_back(loans);
    return loans;
  }

  void end_all_brief() {
    std::unique_lock held(mutex_);
    const std::vector<std::weak_ptr<ThreadLoans>> threads = threads_;
    held.unlock();
    for (const auto& thread : threads) {
      if (const auto loans = thread.lock()) loans->end_all_brief();
    }
  }

 private:
  std::mutex mutex_;
  std::vector<std::weak_ptr<ThreadLoans>> threads_;
};

ThreadLoans& current_loans() {
  if (in_backward_pass()) {
    thread_local const std::shared_ptr<ThreadLoans> in_backward = BackwardLoans::all().add_thread();
    return *in_backward;
  }
  thread_local ThreadLoans own;
  return own;
}

// Those whose addresses Python has taken within this thread's custom operator.
thread_local std::vector<WeakStorage> addressed_in_operator;

const OperatorInfo& taking_an_address() {
  static const auto* const info = new OperatorInfo{.name = "data_ptr", .kind = 3};
  return *info;
}

// Null unless the storage's address matters to an engine.
Accelerator* accelerator_at_work(const c10::StorageImpl* storage) {
  if (storage == nullptr || EngineWork::active()) return nullptr;
  Accelerator* accelerator = EngineRegistry::find(storage->device());
  return accelerator != nullptr && accelerator->engine().has_work() ? accelerator : nullptr;
}

// A bare storage is taken over now, or the next operator would do that and then move it.
std::optional<Operand> operand_to_lend(Accelerator* accelerator, c10::StorageImpl* storage) {
  if (accelerator == nullptr) return std::nullopt;
  return Call::current(accelerator->engine()) != nullptr ? as_device_operand(storage, true)
                                                         : manage(storage, true, {});
}

// Loads the operands, as part of the operator in progress if there is one. It releases the GIL,
// since a rebuild may wait for a thread that needs it.
void with_resident(Accelerator& accelerator, const OperatorInfo& info,
                   std::span<const Operand> operands, c10::function_ref<void(Operation&)> work) {
  Operation* const running = Call::current_operation(accelerator.engine());
  try {
    std::optional<py::gil_scoped_release> release;
    if (Py_IsInitialized() != 0 && PyGILState_Check() != 0) release.emplace();
    OpScope own(accelerator.engine(), info);
    own.operation().context = device_context();
    Operation& operation = running != nullptr ? *running : own.operation();
    accelerator.engine().use(operation, operands);
    work(operation);
    own.end();
  } catch (...) {
    if (running != nullptr) throw;
    rethrow_for_python();
  }
}

// Loads the storages on each accelerator in turn, in nested scopes, and then calls `work`.
void run_on_each(std::span<Accelerator* const> accelerators, const OperatorInfo& info,
                 std::span<c10::StorageImpl* const> storages, c10::function_ref<void()> work) {
  if (accelerators.empty()) return work();
  Accelerator& accelerator = *accelerators.front();
  std::vector<Operand> operands;
  for (c10::StorageImpl* storage : storages) {
    if (storage->device() != accelerator.device.id()) continue;
    if (auto operand = operand_to_lend(&accelerator, storage)) {
      operand->writes = !InSelfContainedKernel::active();  // whose schema says what it writes
      operands.push_back(*operand);
    }
  }
  const bool outermost = Call::current(accelerator.engine()) == nullptr;
  if (outermost) before_device_operator(accelerator);
  with_resident(accelerator, info, operands, [&](Operation& operation) {
    const Call call(accelerator.engine(), operation);
    const auto restore =
        c10::make_scope_exit([&, in_kernel = std::exchange(operation.in_kernel, true)] {
          operation.in_kernel = in_kernel;
        });
    try {
      run_on_each(accelerators.subspan(1), info, storages, work);
    } catch (const py::error_already_set&) {
      rethrow_nested_error();
    }
    if (outermost) extend_addresses_past(accelerator, operation);
  });
}

}  // namespace

void lend_address(c10::StorageImpl* storage, Loans::Kind kind) {
  Accelerator* const accelerator = accelerator_at_work(storage);
  const std::optional<Operand> operand = operand_to_lend(accelerator, storage);
  if (!operand) return;
  DeviceBackend& backend = accelerator->backend;
  const Operation* running = Call::current_operation(accelerator->engine());
  if (running != nullptr && backend.is_pinned_by(*running, *operand)) return;

  const Loans::Request request = current_loans().request(*accelerator, kind);
  if (backend.renew_loan(*operand, request)) return;
  with_resident(*accelerator, taking_an_address(), {&*operand, 1}, [&](Operation& operation) {
    backend.lend(*operand, request, /*brief=*/!operation.bound);
  });
}

void lend_address_to_python(c10::StorageImpl* storage, Loans::Kind kind) {
  Accelerator* const accelerator = accelerator_at_work(storage);
  if (accelerator == nullptr) return;
  const Operation* running = Call::current_operation(accelerator->engine());
  if (running != nullptr && !running->info.builtin && !InSelfContainedKernel::active()) {
    addressed_in_operator.push_back(weak_storage(storage));
  }
  lend_address(storage, kind);
}

void on_device_address_taken(c10::StorageImpl* storage) {
  if (storage == AlreadyLent::storage()) return;
  (LastingAddresses::active() ? lend_address_to_python : lend_address)(storage,
                                                                       Loans::Kind::kArgument);
}

void before_device_operator(Accelerator& accelerator) { current_loans().unprotect(accelerator); }

void extend_addresses_past(Accelerator& accelerator, Operation& operation) {
  if (addressed_in_operator.empty()) return;
  for (WeakStorage& addressed : std::exchange(addressed_in_operator, {})) {
    const c10::intrusive_ptr<c10::StorageImpl> storage = addressed.lock();
    const std::optional<Operand> operand = as_device_operand(storage.get(), true);
    if (!operand) continue;
    if (storage->device() != accelerator.device.id()) {
      addressed_in_operator.push_back(std::move(addressed));  // for that device's scope
    } else if (accelerator.backend.is_pinned_by(operation, *operand)) {
      // It may be written through that address later, whatever the operator has declared.
      if (accelerator.backend.is_only_read_by(operation, *operand))
        accelerator.engine().use(operation, {&*operand, 1});
      accelerator.backend.lend(*operand, current_loans().request(accelerator, Loans::Kind::kSingle),
                               /*brief=*/!operation.bound);
    }
  }
}

void after_device_operator(Accelerator& accelerator) { current_loans().end_brief(accelerator); }

void take_back_addresses_of_the_step() {
  bool any = false;
  EngineRegistry::for_each_accelerator([&](Accelerator&) { any = true; });
  if (!any) return;
  current_loans().end_all_brief();
  BackwardLoans::all().end_all_brief();
  EngineRegistry::for_each_accelerator([](Accelerator& each) {
    each.backend.with_loans([](Loans& loans) { loans.end_unprotected(); });
  });
  forget_address_identities();
}

// It is a borrower that runs no operator, so its one loan stays protected.
HeldAddress::HeldAddress(c10::StorageImpl* storage, c10::function_ref<void()> take)
    : device_(storage->device()) {
  Accelerator* const accelerator = accelerator_at_work(storage);
  const std::optional<Operand> operand = operand_to_lend(accelerator, storage);
  if (!operand) {
    count_export(storage, 1);
    auto undo = c10::make_scope_exit([&] { count_export(storage, -1); });
    take();
    undo.release();
    unmanaged_ = storage;
    return;
  }
  DeviceBackend& backend = accelerator->backend;
  auto undo = c10::make_scope_exit(
      [&] { backend.with_loans([&](Loans& loans) { loans.end_brief(borrower_at(this)); }); });
  with_resident(*accelerator, taking_an_address(), {&*operand, 1}, [&](Operation&) {
    backend.lend(*operand, {borrower_at(this), Loans::Kind::kSingle}, /*brief=*/true);
  });
  const AlreadyLent lent(storage);
  take();
  undo.release();
  backend.with_loans([&](Loans& loans) { loans.watch_again(borrower_at(this)); });
}

HeldAddress::~HeldAddress() {
  if (unmanaged_ != nullptr) count_export(unmanaged_, -1);
  if (Accelerator* accelerator = EngineRegistry::find(device_)) {
    accelerator->backend.with_loans([&](Loans& loans) { loans.end_brief(borrower_at(this)); });
  }
}

void run_as_device_operator(const OperatorInfo& info, std::span<c10::StorageImpl* const> storages,
                            Reach reach, c10::function_ref<void()> work) {
  std::vector<Accelerator*> involved;
  EngineRegistry::for_each_accelerator([&](Accelerator& each) {
    const auto is_here = [&](const auto* storage) { return storage->device() == each.device.id(); };
    if (each.engine().has_work() &&
        (reach == Reach::kAllDevices || std::ranges::any_of(storages, is_here))) {
      involved.push_back(&each);
    }
  });
  run_on_each(involved, info, storages, work);
}

void disown(std::span<c10::StorageImpl* const> storages, const char* reason) {
  static const auto* const info =
      new OperatorInfo{.name = "Keeping a tensor in place", .advice = "keep less"};
  for (c10::StorageImpl* storage : storages) {
    leave_alone(storage, reason);
    const std::optional<Operand> operand = as_device_operand(storage, true);
    Accelerator* const accelerator = EngineRegistry::find(storage->device());
    if (!operand || accelerator == nullptr) continue;
    with_resident(*accelerator, *info, {&*operand, 1}, [&](Operation& operation) {
      accelerator->backend.disown(operation, {&*operand, 1});
    });
  }
}

}  // namespace ebbtide
