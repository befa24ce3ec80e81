#include "session.h"

#include "device/device_addresses.h"
#include "dispatch/regions.h"

namespace ebbtide {

std::size_t Session::add(c10::Device device, const SessionOptions& options) {
  const std::lock_guard held(adding_);
  const std::span<const Member> others = members();
  // A device whose entry failed is added again at the next try.
  const auto known = std::ranges::find(others, device.str(), &Member::name);
  if (known != others.end()) return known - others.begin();
  TORCH_INTERNAL_ASSERT(others.empty() || (!device.is_cpu() && others.front().on_device));
  Member member{};
  if (device.is_cpu()) {
    EngineRegistry::install_for_cpu();
    const auto session = EngineRegistry::cpu().open(options);
    member = {.name = "cpu", .engine = &cpu_engine(), .state = &session->state, .in_ram = session};
  } else {
    Accelerator& accelerator = EngineRegistry::open(device);
    const auto session = accelerator.backend.open(
        options, others.empty() ? HostTier::make_store(accelerator.device, options)
                                : others.front().on_device->host.store());
    member = {.name = device.str(),
              .engine = &accelerator.engine(),
              .state = &session->state,
              .accelerator = &accelerator,
              .on_device = session};
  }
  members_.at(others.size()) = std::move(member);
  ++count_;
  for (const Member& each : members()) {
    if (!others.empty()) each.engine->with_lock([&] { each.state->train_on_any_thread(); });
  }
  return others.size();
}

void Session::enter(std::size_t device, std::span<c10::StorageImpl* const> existing,
                    PyObject* cap_switch) {
  const Member& member = at(device);
  if (member.in_ram) {
    EngineRegistry::cpu().enter(member.in_ram, cpu_operands(existing));
  } else {
    enter_accelerator(member, existing, cap_switch);
  }
  if (!in_block_.exchange(true)) enter_block();
}

void Session::enter_accelerator(const Member& member, std::span<c10::StorageImpl* const> existing,
                                PyObject* cap_switch) const {
  Accelerator& accelerator = *member.accelerator;

  accelerator.cap.set_switch(cap_switch);
  size_lists(member);
  if (!in_block_) take_back_addresses_of_the_step();
  accelerator.backend.select(member.on_device);
  for (c10::StorageImpl* storage : existing) {
    if (storage->device() == accelerator.device.id()) manage(storage, false, {});
  }
  accelerator.backend.enter(member.on_device);
  accelerator.cap.turn(true);
}

void Session::size_lists(const Member& member) {
  if (member.accelerator == nullptr) return;
  const Budget& budget = member.on_device->budget;
  const Bytes total =
      member.engine->with_lock([&] { return std::min(budget.total(), budget.storage_cap()); });
  member.accelerator->largest_list = std::min(total / 16, Accelerator::kLargestList);
}

void Session::resize(std::size_t device, const BudgetSize& size) {
  const Member& member = at(device);
  if (member.in_ram) return EngineRegistry::cpu().resize(member.in_ram, size);
  member.accelerator->backend.resize(member.on_device, size);
  if (in_block_) size_lists(member);
}

void Session::end_step() {
  take_back_addresses_of_the_step();
  for (const Member& member : members()) {
    member.engine->end_step(*member.state);
    if (in_block_) size_lists(member);  // the budget may have grown
  }
}

void Session::leave() {
  if (in_block_.exchange(false)) leave_block();
  take_back_addresses_of_the_step();
  for (const Member& member : members()) {
    if (member.accelerator != nullptr) member.accelerator->cap.turn(false);
    member.engine->leave(*member.state);
  }
}

void Session::close(std::size_t device, Bytes room) {
  const Member& member = at(device);
  if (!in_block_) take_back_addresses_of_the_step();
  member.engine->leave(*member.state);
  if (member.in_ram) return EngineRegistry::cpu().close(*member.in_ram, room);
  // Another session may be entered there.
  if (member.engine->phase() != Engine::Phase::kEntered)
    member.accelerator->cap.set_switch(Py_None);
  member.accelerator->backend.close(*member.on_device, room);
}

Stats Session::stats(std::size_t device) {
  const Member& member = at(device);
  return member.engine->stats(*member.state);
}

}  // namespace ebbtide
