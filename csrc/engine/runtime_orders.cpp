// The program's own orders: the engine's side of the manual controls.
#include "engine/engine.h"

namespace ebbtide {

HintId Runtime::give(const Operand& operand, const SwapHint& order) {
  const Lock lock(mutex_);
  Storage* storage = session_ ? resolve(operand) : nullptr;
  if (storage == nullptr || storage->unmovable != UnmovableReason::kNone) return HintId::kNone;
  const HintId id = hints_.add(*storage, order);
  last_active_ = now();
  return id;
}

void Runtime::withdraw(std::span<const HintId> orders, bool at_once) noexcept {
  const Lock lock(mutex_);
  for (const HintId order : orders) hints_.withdraw(order);
  if (at_once) dismiss_released();
}

bool Runtime::unchanged(HintId order) {
  const Lock lock(mutex_);
  return hints_.unchanged(order);
}

void Runtime::end_region(RegionId region, NodeNumber first, NodeNumber last) {
  const Lock lock(mutex_);
  hints_.end_region(region, first, last);
  dismiss_released();
  last_active_ = now();
}

void Runtime::call_at(NodeNumber first, NodeNumber last, NodeNumber when) {
  const Lock lock(mutex_);
  hints_.call_at(first, last, when);
}

void Runtime::reach(const Context& context) {
  const Lock lock(mutex_);
  if (!context.node) return;
  bind(context);
  hints_.reach(*context.node);
  last_active_ = now();
}

void Runtime::command(GroupId group, ManualSwapper::Command command) {
  const Lock lock(mutex_);
  hints_.command(group, command);
  dismiss_released();
  last_active_ = now();
}

void Runtime::report_failed_orders() {
  const Lock lock(mutex_);
  if (const std::exception_ptr failure = hints_.take_failure()) std::rethrow_exception(failure);
}

bool Runtime::grant(Bytes size) {
  const Lock lock(mutex_);
  return session_ && inside_ && session_->spare_budget().grant(size);
}

void Runtime::dismiss_released() noexcept {
  for (const ManualSwapper::Released& released : hints_.take_released()) {
    Storage* storage = storages_.find(released.storage);
    if (storage != nullptr && session_ && !hints_.has(*storage)) dismiss(*storage, released);
  }
}

}  // namespace ebbtide
