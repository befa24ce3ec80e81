// Lending addresses, and taking them back. loans.h has the rules.
#include <algorithm>

#include "backends/device/device_backend.h"

namespace ebbtide {

bool DeviceRuntime::is_pinned_by(const Operation& operation, const Operand& operand) {
  const Lock lock(mutex_);
  const Storage* storage = storages_.find(operand.bytes.data);
  return storage != nullptr &&
         std::ranges::count(operation.pinned, storage->id(), &Pin::storage) > 0;
}

bool DeviceRuntime::renew_loan(const Operand& operand, Loans::Request request) {
  const Lock lock(mutex_);
  Storage* storage = storages_.find(operand.bytes.data);
  return storage == nullptr || loans_.renew(*storage, request);
}

void DeviceRuntime::lend(const Operand& operand, Loans::Request request, bool brief) {
  const Lock lock(mutex_);
  Storage* storage = storages_.find(operand.bytes.data);
  if (storage == nullptr) return;
  loans_.add(*storage, request, brief);
  // So that the plan moves other storages in its stead.
  if (!brief && !loans_overflow_ && session_) session_->trace_policy(*storage, SavePolicy::kKeep);
}

void DeviceRuntime::watch_again(Borrower borrower) {
  const Lock lock(mutex_);
  loans_.watch_again(borrower);
}

void DeviceRuntime::unprotect_loans(Borrower borrower) noexcept {
  const Lock lock(mutex_);
  loans_.unprotect(borrower);
}

void DeviceRuntime::end_brief_loans(Borrower borrower) noexcept {
  const Lock lock(mutex_);
  loans_.end_brief(borrower);
  after_operation();
}

void DeviceRuntime::end_unprotected_loans() noexcept {
  const Lock lock(mutex_);
  loans_.end_unprotected();
  loans_overflow_ = false;
  after_operation();
}

// Some are ended ahead of need, or every later operator would first evict all that is not lent.
bool DeviceRuntime::revoke_loans(Bytes size) {
  // A plan that spared them would now only move the other storages more often.
  if (!std::exchange(loans_overflow_, true)) {
    for (const Storage& storage : storages_.all()) {
      if (storage.held > 0) session_->trace_policy(storage, storage.policy);
    }
  }
  const Bytes ahead = std::min(budget().limit(), budget().ceiling()) / 8;
  if (!loans_.revoke(std::max(size, kSmallest), ahead)) return false;
  after_operation();
  return true;
}

// The addresses that are still lent are protected ones, and so part of what is needed at once.
BudgetError DeviceRuntime::refusal_of(const Operation& operation, bool ran_to_its_end) {
  Operation with_loans = operation;
  for (const Storage& storage : storages_.all()) {
    if (storage.held == 0 || storage.unmovable != UnmovableReason::kNone ||
        std::ranges::count(operation.pinned, storage.id(), &Pin::storage) > 0) {
      continue;
    }
    with_loans.pinned.push_back({.storage = storage.id()});
    with_loans.argument_bytes += storage.size();
  }
  return Runtime::refusal_of(with_loans, ran_to_its_end);
}

}  // namespace ebbtide
