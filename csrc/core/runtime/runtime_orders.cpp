// The program's own orders: the engine's side of the manual controls.
#include "runtime/runtime.h"

namespace ebbtide {

OrderId Runtime::give(const Operand& operand, const Order& order) {
  const Lock lock(mutex_);
  Storage* storage = session_ ? resolve(operand) : nullptr;
  if (storage == nullptr || storage->anchor != Anchor::kNone) return OrderId::kNone;
  const OrderId id = orders_.add(*storage, order);
  last_active_ = now();
  return id;
}

void Runtime::withdraw(std::span<const OrderId> orders, bool at_once) noexcept {
  const Lock lock(mutex_);
  for (const OrderId order : orders) orders_.withdraw(order);
  if (at_once) dismiss_released();
}

bool Runtime::unchanged(OrderId order) {
  const Lock lock(mutex_);
  return orders_.unchanged(order);
}

void Runtime::end_region(RegionId region, NodeNumber first, NodeNumber last) {
  const Lock lock(mutex_);
  orders_.end_region(region, first, last);
  dismiss_released();
  last_active_ = now();
}

void Runtime::call_at(NodeNumber first, NodeNumber last, NodeNumber when) {
  const Lock lock(mutex_);
  orders_.call_at(first, last, when);
}

void Runtime::reach(const Context& context) {
  const Lock lock(mutex_);
  if (!context.node) return;
  bind(context);
  orders_.reach(*context.node);
  last_active_ = now();
}

void Runtime::command(GroupId group, Orders::Command command) {
  const Lock lock(mutex_);
  orders_.command(group, command);
  dismiss_released();
  last_active_ = now();
}

void Runtime::report_failed_orders() {
  const Lock lock(mutex_);
  if (const std::exception_ptr failure = orders_.take_failure()) std::rethrow_exception(failure);
}

bool Runtime::grant(Bytes size) {
  const Lock lock(mutex_);
  return session_ && inside_ && session_->leeway().grant(size);
}

void Runtime::dismiss_released() noexcept {
  for (const Orders::Released& released : orders_.take_released()) {
    Storage* storage = residency_.find(released.storage);
    if (storage != nullptr && session_ && !orders_.has(*storage)) dismiss(*storage, released);
  }
}

}  // namespace ebbtide
