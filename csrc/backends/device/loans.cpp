#include "backends/device/loans.h"

#include <algorithm>

#include "base/log.h"

namespace ebbtide {

bool Loans::renew(Storage& storage, Request request) {
  if (is_protected(storage.id(), request.borrower)) {
    context_.blocks.of(storage).prepare_write();  // the stream may be another by now
    renew_or_insert(storage, request, positions_.at({storage.id(), request.borrower})->brief);
    return true;
  }
  watch_again(request.borrower);
  Recent& recent = recent_[request.borrower];
  recent.last = StorageId::kNone;
  if (request.kind == Kind::kArgument && recent.arguments.size() == kArguments) {
    recent.arguments.pop_front();
  }
  return false;
}

void Loans::add(Storage& storage, Request request, bool brief) {
  renew_or_insert(storage, request, brief);
  // So that the plan moves other storages in its stead.
  if (!brief && !revoked_in_step_)
    context_.engine.session().trace_policy(storage, SavePolicy::kKeep);
}

void Loans::renew_or_insert(Storage& storage, Request request, bool brief) {
  const Loan loan{&storage, request.borrower, context_.device.current_stream(), brief,
                  ++last_serial_};
  const std::pair key(storage.id(), request.borrower);
  if (const auto known = positions_.find(key); known != positions_.end()) {
    *known->second = loan;
    by_age_.splice(by_age_.end(), by_age_, known->second);
  } else {
    positions_[key] = by_age_.insert(by_age_.end(), loan);
    ++storage.held;
  }

  watch_again(request.borrower);
  Recent& recent = recent_[request.borrower];
  if (brief && !is_protected(storage.id(), request.borrower)) recent.brief.push_back(storage.id());
  recent.last = storage.id();
  recent.first_serial = std::min(recent.first_serial, loan.serial);
  if (request.kind != Kind::kArgument) return;
  std::erase(recent.arguments, storage.id());
  recent.arguments.push_back(storage.id());
  if (recent.arguments.size() > kArguments) recent.arguments.pop_front();
}

void Loans::watch_again(Borrower borrower) {
  const auto recent = recent_.find(borrower);
  Storage* last = recent != recent_.end() ? context_.storages().find(recent->second.last) : nullptr;
  if (last != nullptr && last->pins == 0 && last->owner) last->owner->set_watched(true);
}

void Loans::unprotect(Borrower borrower) {
  const auto recent = recent_.find(borrower);
  if (recent == recent_.end()) return;
  watch_again(borrower);
  recent->second.arguments.clear();
  recent->second.last = StorageId::kNone;
  recent->second.first_serial = UINT64_MAX;
}

void Loans::end_brief(Borrower borrower) {
  watch_again(borrower);
  const auto recent = recent_.extract(borrower);
  for (const StorageId storage : recent ? recent.mapped().brief : std::vector<StorageId>()) {
    const auto known = positions_.find({storage, borrower});
    if (known != positions_.end() && known->second->brief) end(known->second);
  }
  context_.engine.backend().after_unpinning();
}

void Loans::end_unprotected() {
  for (auto loan = by_age_.begin(); loan != by_age_.end();) {
    loan = is_protected(loan->storage->id(), loan->borrower) ? std::next(loan) : end(loan);
  }
  revoked_in_step_ = false;
  context_.engine.backend().after_unpinning();
}

// Some are ended ahead of need, or every later operator would first evict all that is not lent.
bool Loans::revoke(Bytes size) {
  // A plan that spared them would now only move the other storages more often.
  if (!std::exchange(revoked_in_step_, true)) {
    for (const Storage& storage : context_.storages().all()) {
      if (storage.held > 0) context_.engine.session().trace_policy(storage, storage.policy);
    }
  }
  const Bytes ahead = std::min(context_.budget().limit(), context_.budget().ceiling()) / 8;
  if (!end_oldest(std::max(size, Engine::kSmallest), ahead)) return false;
  context_.engine.backend().after_unpinning();
  return true;
}

// Until they come to `size` bytes, or none is left that no operator uses. It goes on to `ahead`
// bytes only with loans whose borrower has run an operator since: the others may all be for one
// kernel.
bool Loans::end_oldest(Bytes size, Bytes ahead) {
  bool any = false;
  Bytes freed = 0;
  for (auto loan = by_age_.begin(); loan != by_age_.end() && freed < std::max(size, ahead);) {
    const Storage& storage = *loan->storage;
    if (freed >= size && is_recent(*loan)) break;
    if (storage.pins > 0 || is_protected(storage.id(), loan->borrower)) {
      ++loan;
      continue;
    }
    log_debug("the budget revokes the address of storage ",
              static_cast<std::uint64_t>(storage.id()));
    loan = end(loan);
    context_.storages().count_revoked_address();
    if (storage.held == 0) freed += storage.size();
    any = true;
  }
  return any;
}

void Loans::forget(const Storage& storage) {
  auto next = positions_.lower_bound({storage.id(), Borrower{}});
  for (; next != positions_.end() && next->first.first == storage.id();
       next = positions_.erase(next)) {
    if (const auto recent = recent_.find(next->first.second); recent != recent_.end()) {
      std::erase(recent->second.arguments, storage.id());
    }
    by_age_.erase(next->second);
  }
}

bool Loans::is_protected(StorageId storage, Borrower borrower) const {
  const auto recent = recent_.find(borrower);
  return recent != recent_.end() && (recent->second.last == storage ||
                                     std::ranges::count(recent->second.arguments, storage) > 0);
}

bool Loans::is_recent(const Loan& loan) const {
  const auto recent = recent_.find(loan.borrower);
  return recent != recent_.end() && loan.serial >= recent->second.first_serial;
}

Loans::Position Loans::end(Position loan) {
  Storage& storage = *loan->storage;
  --storage.held;
  ++storage.writes;
  try {
    // Whatever moves it next must follow the borrower's kernels.
    const StreamId current = context_.device.current_stream();
    if (loan->stream != current) context_.device.record_event(loan->stream)->block(current);
    context_.blocks.of(storage).prepare_read();
  } catch (const std::exception& error) {
    log_debug("the device has failed: ", error.what());
  }
  positions_.erase({storage.id(), loan->borrower});
  return by_age_.erase(loan);
}

}  // namespace ebbtide
